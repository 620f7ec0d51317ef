// Package engine reads what the program that started muster (srun, mpirun, Kubernetes) says about the launch, and
// parses lists of hosts. An environment is a slice of KEY=VALUE.
//
// A new engine touches only this folder: write its detector, list that in Detect, and list the variables that make a
// process its task in scrub.go. Other packages never test an engine's name. They ask the Placement.
package engine

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A Placement says where a process stands in a launch.
type Placement struct {
	// Engine is slurm, openmpi, hydra, flux, pals, jsrun, mvapich, kubernetes or torchrun; "" for a lone process.
	Engine string
	// This is process Index of Count. Count is 0 if the engine does not say; a lone process is 0 of 1.
	Index, Count int
	// Job is the same throughout the launch and differs from that of any concurrent one; "" if nothing names it.
	Job string
	// Leader is the host:port of process 0, if the engine implies one.
	Leader string
	// FirstHost is the first that the engine lists, if the launch spans several. Process 0 is there in the usual layouts.
	FirstHost string
	// OneHost says that the whole launch is known to be on this host.
	OneHost bool
	// MPI says that the engine offers its tasks an MPI world.
	MPI bool
	// PMIFD is the inherited descriptor of the engine's PMI server, or -1.
	PMIFD int
	// PerNode is the ranks per host that Kubeflow asks for: a number, auto, cpu or gpu.
	PerNode string
	// OneGPUPerTask says that several tasks share this host and that this one sees a single GPU, so that a
	// local rank is no device index.
	OneGPUPerTask bool
}

// FakesTerminal reports whether stdout looks like a terminal, but leads to the engine, and from there anywhere.
func (p Placement) FakesTerminal() bool { return p.Engine == "openmpi" || p.Engine == "jsrun" }

// DropsOutput reports whether, once a task has been killed, the engine drops what is on its way when the last ends.
func (p Placement) DropsOutput() bool { return p.Engine == "slurm" }

// StartsPods reports whether each process has a log of its own and no MPI world, and may be independent of the others.
func (p Placement) StartsPods() bool { return p.Engine == "kubernetes" }

// SharesPMI reports whether an MPI program can still use the PMI connection after muster has. Slurm's server takes one
// greeting, and a program that sends a second hangs.
func (p Placement) SharesPMI() bool { return p.Engine == "hydra" }

// A detector recognises one engine, and returns a Placement without an Engine if that did not start the process.
type detector func(*variables) Placement

// Detect finds the engine that started an agent. A launcher's tasks inherit the variables of whatever it runs in,
// so the launchers that run inside others are asked first, and every value comes from the one that answers.
func Detect(env []string) (Placement, error) {
	return detect(env, jsrun, openMPI, hydra, mvapich, flux, pals, slurm, barePMI, kubeflow, leaderWorkerSet, indexedJob)
}

// DetectRank is Detect for a process that is itself a rank, and so may have been started by torchrun.
func DetectRank(env []string) (Placement, error) {
	if p, err := detect(env, torchrun); err != nil || p.Engine != "" {
		return p, err
	}
	p, err := Detect(env)
	if p.Engine == "hydra" {
		p.Job = hydraLaunch(p.PMIFD)
	}
	return p, err
}

func detect(env []string, detectors ...detector) (Placement, error) {
	v := &variables{env: env}
	for _, recognise := range detectors {
		p := recognise(v)
		if v.err != nil {
			return Placement{PMIFD: -1}, v.err
		}
		if p.Engine != "" {
			return p, nil
		}
	}
	return Placement{Count: 1, PMIFD: -1}, nil
}

// variables reads an environment and remembers the first bad value. An empty variable counts as unset.
type variables struct {
	env []string
	err error
}

func (v *variables) get(key string) string {
	for _, entry := range slices.Backward(v.env) {
		if k, value, _ := strings.Cut(entry, "="); k == key {
			return value
		}
	}
	return ""
}

func (v *variables) has(key string) bool { return v.get(key) != "" }

func (v *variables) fail(key, problem string) {
	if v.err == nil {
		v.err = fmt.Errorf("%s=%q %s", key, v.get(key), problem)
	}
}

// number returns a variable's value, which must not be below least, or else unset.
func (v *variables) number(key string, least, unset int) int {
	if !v.has(key) {
		return unset
	}
	n, err := strconv.ParseInt(v.get(key), 10, 32)
	if err != nil || int(n) < least {
		v.fail(key, fmt.Sprintf("is not a whole number from %d up", least))
		return unset
	}
	return int(n)
}

// place starts a Placement from the variables that hold the index and, if it is set, the count.
func (v *variables) place(engine, indexKey, countKey string) Placement {
	p := Placement{Engine: engine, Index: v.number(indexKey, 0, 0), Count: v.number(countKey, 1, 0), PMIFD: -1}
	v.checkIndex(p, indexKey, countKey)
	return p
}

func (v *variables) checkIndex(p Placement, indexKey, countKey string) {
	if p.Count > 0 && p.Index >= p.Count {
		v.fail(indexKey, fmt.Sprintf("is not below %s=%s", countKey, v.get(countKey)))
	}
}

// job names a launch by the variable idKey, without which it has no name, and those of the others that are set.
func (v *variables) job(engine, idKey string, others ...string) string {
	if !v.has(idKey) {
		return ""
	}
	name := engine + "-" + v.get(idKey)
	for _, key := range others {
		if v.has(key) {
			name += "-" + v.get(key)
		}
	}
	return name
}

func (v *variables) pmiFD() int { return v.number("PMI_FD", 0, -1) }

// oneGPU reports whether exactly one GPU is visible.
func (v *variables) oneGPU() bool {
	return slices.ContainsFunc([]string{"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}, func(key string) bool {
		list := v.get(key)
		return list != "" && list != "-1" && list != "NoDevFiles" && !strings.Contains(list, ",")
	})
}
