package launch

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/engine"
	"github.com/muster/muster/internal/launch/rendezvous"
	"github.com/muster/muster/internal/wire/proto"
)

// place is where this agent stands.
type place struct {
	node         job.Node
	oneHost      bool
	ownGPUs      bool // the engine shows each agent only its own
	nested       bool // a process of another job started this one
	meeting      Meeting
	speaks       bool // false where the engine merges all agents' output, and the leader's agent speaks for them
	warnings     []string
	fakeTerminal bool // stdout looks like a terminal, but leads to the engine, and from there anywhere
	dropsOutput  bool // once a task has been killed, the engine drops the output that is on its way when the last one ends

	env, engineEnv []string
	engineMPI      bool
	enginePMI      *os.File
}

// locate works the place out from the description and the engine, and completes the description.
func locate(o *Options) (p place, err error) {
	spec := &o.Spec
	env, nested := Environment()
	placement, err := detect(*spec, env, nested || o.Meeting != nil || o.Owner != nil && o.startsProcesses())
	if err != nil {
		return p, err
	}
	spec.Nodes, spec.NodeRank, spec.Leader = placement.Count, placement.Index, placement.Leader
	if o.startsProcesses() {
		if err := framework.Prepare(spec, env, nested); err != nil {
			return p, err
		}
		if err := takeWarm(spec, env); err != nil {
			return p, err
		}
		if spec.Ranks() == 0 && spec.PerNode == "" {
			spec.PerNode = placement.PerNode
		}
	}

	if spec.Spares >= spec.Nodes {
		return p, fmt.Errorf("--spares %d: the job has %d agents, and at least one must have ranks", spec.Spares, spec.Nodes)
	}

	p.node = job.Node{Index: placement.Index, Slots: spec.Slots}
	p.node.Host, _ = os.Hostname()
	if p.node.PerNode, err = PerNode(spec.PerNode, env); err != nil {
		return p, err
	}
	if spec.Nodes > 1 {
		p.node.HostID = host.ID()
		if all, err := host.Affinity(); err == nil {
			p.node.CPUs = fmt.Sprint(all)
		}
	} else if _, err := job.NewPlan(*spec, []job.Node{p.node}); err != nil {
		return p, err
	}
	if spec.HostPerAgent {
		p.node.HostID += " " + strconv.Itoa(os.Getpid())
	}
	spec.Launch = cmp.Or(spec.Launch, placement.Job)
	p.speaks = p.node.Index == 0 || o.Meeting == nil && (placement.Engine == "" || placement.StartsPods())
	p.oneHost, p.ownGPUs, p.nested = placement.OneHost, placement.OneGPUPerTask, nested
	p.fakeTerminal = placement.FakesTerminal()
	p.dropsOutput = placement.DropsOutput() && o.startsProcesses()
	if placement.OneGPUPerTask && p.node.Index == 0 && o.startsProcesses() {
		p.warnings = append(p.warnings, "the launcher gave each task one GPU, so LOCAL_RANK is no device index: use device 0")
	}

	p.engineEnv = environ.Without(env, proto.NotInherited...)
	p.env, p.engineMPI = engine.WithoutLaunch(p.engineEnv), placement.MPI
	if placement.PMIFD >= 0 && o.startsProcesses() {
		p.enginePMI = os.NewFile(uintptr(placement.PMIFD), "PMI_FD")
	}
	p.meeting, err = chooseMeeting(o, placement)
	return p, err
}

// detect asks the flags, then the engine, which agent this is.
func detect(spec job.Spec, env []string, ignoreEngine bool) (engine.Placement, error) {
	p := engine.Placement{Count: 1, PMIFD: -1}
	var err error
	switch byHand := spec.Nodes > 0 && spec.NodeRank != -1; {
	case byHand:
		p.Index = spec.NodeRank
	case ignoreEngine:
	case spec.Gang().Kind == job.External:
		p, err = engine.DetectRank(env)
		p.PMIFD = -1 // it is the program's, which may be using it
	default:
		p, err = engine.Detect(env)
	}
	if err != nil {
		return p, err
	}
	if p.Engine != "" && p.Count > 0 && spec.Nodes > 0 && p.Count != spec.Nodes {
		return p, fmt.Errorf("--nodes %d, but %s started %d agents", spec.Nodes, p.Engine, p.Count)
	}
	if p.Engine == "" && spec.Nodes > 1 && spec.NodeRank == -1 {
		return p, errors.New("--nodes needs --node-rank, as no launcher says which node this is")
	}
	if spec.Leader != "" && spec.Nodes != 1 {
		if err := engine.CheckAddress(spec.Leader); err != nil {
			return p, err
		}
	}
	p.Count, p.Leader = cmp.Or(spec.Nodes, p.Count), cmp.Or(spec.Leader, p.Leader)
	if p.StartsPods() && p.Count == 0 { // the Pods of an Indexed Job are as often independent
		return engine.Placement{Count: 1, PMIFD: -1}, nil
	}
	p.MPI = p.MPI && !spec.TakesLateNodes() && len(spec.Gangs()) == 1 && (spec.Ranks() == 0 || spec.Ranks() == p.Count)
	switch {
	case p.Count == 0:
		return p, fmt.Errorf("%s does not say how many agents it started: give that with --nodes", p.Engine)
	case p.Count > job.MaxNodes:
		return p, fmt.Errorf("%d agents: a job has at most %d", p.Count, job.MaxNodes)
	case p.Index >= p.Count:
		return p, fmt.Errorf("this is node %d, but the job has only %d", p.Index, p.Count)
	}
	return p, nil
}

// sealEngine keeps the engine's PMI descriptor from all children but the rank that is meant to have it. It must come
// before the first keeper starts.
func sealEngine() {
	if fd, err := strconv.Atoi(os.Getenv("PMI_FD")); err == nil && fd > 2 {
		syscall.CloseOnExec(fd)
	}
}

// PerNode is what --per-node comes to on this host, or 0 if it is not given.
func PerNode(wish string, env []string) (int, error) {
	switch wish {
	case "":
		return 0, nil
	case "cpu":
		return host.CPUs(), nil
	case "gpu", "auto":
		gpus, err := host.GPUs(env)
		if err == nil {
			return gpus, nil
		}
		if device := host.UncountedAccelerator(); device != "" {
			return 0, fmt.Errorf("cannot count the accelerators behind %s: give a number of ranks for each node, or cpu, in place of %s", device, wish)
		}
		if wish == "auto" {
			return host.CPUs(), nil
		}
		return 0, fmt.Errorf("--per-node gpu: %w", err)
	}
	count, err := strconv.Atoi(wish)
	if err != nil || count < 1 || count > job.MaxRanksPerNode {
		return 0, fmt.Errorf("--per-node %s: give gpu, cpu or a number from 1 to %d", wish, job.MaxRanksPerNode)
	}
	return count, nil
}

func chooseMeeting(o *Options, placement engine.Placement) (Meeting, error) {
	switch {
	case o.Meeting != nil:
		return o.Meeting, nil
	case placement.Count == 1 || placement.Leader != "":
		return knownAddress{placement.Leader, o.Secret}, nil
	case placement.Engine == "":
		return nil, errors.New("--nodes needs --leader HOST:PORT, where node 0 will listen")
	}
	return rendezvous.Open(placement, o.Secret, o.Spec.Ports)
}
