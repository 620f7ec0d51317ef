package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/job"
)

const (
	mib, gib = 1 << 20, 1 << 30
	// dockerShm is the size of /dev/shm in a container that asks for no other.
	dockerShm = 64 * mib
	// An agent needs filesPerRank descriptors for each rank while they start, and about ownFiles for itself.
	filesPerRank, ownFiles = 7, 32
)

const openPorts = "let the machines reach each other on all ports, as NCCL and gloo need; muster's own can be held to a --port-range"

// judge turns the facts of all machines, the leader's first, into a report.
func judge(request Request, all []facts) Report {
	r := newReport()
	all = slices.Clone(all)
	r.placeRanks(request, all)
	for _, f := range all {
		r.Machines = append(r.Machines, f.Machine)
		if f.Link != nil {
			r.Links = append(r.Links, *f.Link)
		}
	}
	for i, f := range all {
		found := func(level Level, check, remedy, format string, args ...any) {
			r.add(Finding{level, check, []string{f.Host}, fmt.Sprintf(format, args...), remedy})
		}
		f.judgeNetwork(found, len(all))
		f.judgeRoom(found, len(all))
		f.judgeFiles(found, all, i == 0)
		f.judgeSoftware(found)
	}
	r.compareLinks()
	r.compareMachines()
	// Problems come last, where a terminal and a failed --check's verdict show them.
	slices.SortStableFunc(r.Findings, func(a, b Finding) int { return cmp.Compare(b.Level, a.Level) })
	return r
}

// placeRanks deals the ranks as the job would. A spare is judged as if it had the first agent's.
func (r *Report) placeRanks(request Request, all []facts) {
	var nodes []job.Node
	for i, f := range all {
		if f.PerNodeError != "" {
			r.add(Finding{Problem, "ranks", []string{f.Host}, f.PerNodeError,
				"ask the scheduler or the container's runtime for GPUs, or give --per-node a number"})
		}
		for _, index := range f.Nodes {
			node := job.Node{Index: index, Host: f.Host, HostID: fmt.Sprint(i), PerNode: f.PerNode}
			if index < len(request.Slots) {
				node.Slots = request.Slots[index]
			}
			nodes = append(nodes, node)
		}
	}
	if request.Spares >= len(nodes) {
		r.add(Finding{Problem, "ranks", nil, fmt.Sprintf("--spares %d leaves no agent of %d with ranks", request.Spares, len(nodes)),
			"start more agents, or ask for fewer spares"})
	}
	if !r.OK || request.Ranks == 0 && request.PerNode == "" && request.Slots == nil {
		return
	}
	slices.SortFunc(nodes, func(a, b job.Node) int { return a.Index - b.Index })
	spec := job.NewSpec(job.Run)
	spec.Gang().Name, spec.Gang().Ranks, spec.Stdin = cmp.Or(request.Role, job.GangName), request.Ranks, job.Process{}
	plan, err := job.NewPlan(spec, nodes[:len(nodes)-request.Spares])
	if err != nil {
		r.add(Finding{Problem, "ranks", nil, err.Error(), "change -n or --per-node, or what the engine starts"})
		return
	}
	for i := range all {
		all[i].Ranks = 0
		for _, index := range all[i].Nodes {
			if index >= len(plan.Shares) {
				index = 0
			}
			all[i].Ranks += plan.Shares[index].Count
		}
	}
}

// finder records a finding about one machine.
type finder func(level Level, check, remedy, format string, args ...any)

func (f facts) judgeNetwork(found finder, machines int) {
	if f.LinkError != "" {
		found(Problem, "network", openPorts, "%s", f.LinkError)
	}
	if f.StoreError != "" {
		found(Problem, "network", openPorts+". Behind NAT, name the addresses that the leader sees with --allow",
			"its ranks cannot reach torch's store on the leader's machine (%s)", f.StoreError)
	}
	switch {
	case f.StateError != "":
		found(Warning, "state_folder", "set MUSTER_DIR to a folder of your own", "the state folder cannot be used: %s", f.StateError)
	case !f.StateShared && machines > 1:
		found(Warning, "state_folder", "set MUSTER_DIR to a folder that the machines share, if there is one",
			"the state folder is not the leader's, so `muster ps`, `status` and `stop` find a job only on its own machines")
	}
}

func (f facts) judgeRoom(found finder, machines int) {
	gpus := len(f.GPUs)
	if f.Ranks > f.CPUs {
		found(Warning, "cpus", "ask for more, as with srun --cpus-per-task, mpirun --bind-to none or a Pod's CPU limit",
			"%d ranks would share %s", f.Ranks, count(f.CPUs, "CPU"))
	}
	// Where a machine has several agents, each may have been given GPUs of its own.
	if gpus > 0 && f.Ranks > gpus && f.Agents == 1 {
		found(Warning, "gpus", "give --per-node gpu", "%d ranks would share %s, which NCCL refuses", f.Ranks, count(gpus, "GPU"))
	}
	if f.Torch != "" && f.Memory > 0 && f.Memory < int64(f.Ranks)*512*mib {
		found(Warning, "memory", "ask for more, as with srun --mem or a Pod's memory limit",
			"%s of memory is little for %s of torch", size(f.Memory), count(f.Ranks, "rank"))
	}
	if f.OOMGroup {
		found(Warning, "memory", "set the kubelet's singleProcessOOMKill, or do without Slurm's OOMKillStep",
			"memory.oom.group is set, so a rank that runs out of memory takes muster with it, and is neither named nor replaced")
	}
	if f.AddressSpace != unlimited && (gpus > 0 || f.AddressSpace < 4*gib) {
		found(Warning, "address_space", "run `ulimit -v unlimited`, and bound memory with a cgroup",
			"ulimit -v is %s, and CUDA and Python's collectives reserve far more addresses than they use", size(f.AddressSpace))
	}
	if f.RDMA && machines > 1 && f.LockedMemory != unlimited && f.LockedMemory < gib {
		found(Warning, "locked_memory", "run `ulimit -l unlimited` before srun, or give docker --ulimit memlock=-1, or a Pod IPC_LOCK",
			"ulimit -l is %s, too little for NCCL or MPI over InfiniBand", size(f.LockedMemory))
	}

	const moreShm = "give docker --shm-size=8g or --ipc=host; in a Pod, mount an emptyDir with `medium: Memory` there"
	switch {
	case f.SharedMemory == unlimited:
	case f.SharedMemory <= dockerShm && gpus > 1 && f.Ranks > 1:
		found(Problem, "shared_memory", moreShm, "/dev/shm has %s free, too little for NCCL between GPUs", size(f.SharedMemory))
	case f.SharedMemory < gib:
		found(Warning, "shared_memory", moreShm, "/dev/shm has %s free, which NCCL, MPI and DataLoader's workers may outgrow", size(f.SharedMemory))
	}
	if f.Ptrace == ptraceNone {
		found(Warning, "ptrace", "set kernel.yama.ptrace_scope to 0 or 1, or give the container SYS_PTRACE",
			"ptrace is forbidden, so --hang-timeout takes ranks that spin in MPI or NCCL for working, and py-spy shows no stacks")
	}
}

func (f facts) judgeFiles(found finder, all []facts, leads bool) {
	needed := ownFiles + filesPerRank*(f.Ranks+f.Agents-1)/f.Agents
	if leads {
		for _, other := range all {
			needed += other.Agents + other.Ranks // each agent's link, and each client of torch's store
		}
	}
	if f.OpenFiles != unlimited && f.OpenFiles < int64(needed) {
		found(Problem, "open_files", "raise the hard limit: `nofile` in limits.conf, LimitNOFILE for slurmd, or docker --ulimit nofile",
			"ulimit -Hn is %d, and muster needs about %d open files", f.OpenFiles, needed)
	}
}

func (f facts) judgeSoftware(found finder) {
	switch {
	case f.PythonError != "":
		found(Problem, "python", "mend it, or put another first on PATH", "%s", f.PythonError)
	case f.TorchError != "":
		found(Problem, "torch", "install a torch whose CUDA the driver supports, or a newer driver; if nvidia-smi fails too, leave the machine out",
			"torch cannot use the GPUs: %s", f.TorchError)
	case f.TorchForCPU && len(f.GPUs) > 0:
		found(Warning, "torch", "install its build for CUDA or ROCm", "torch %s was built without support for GPUs", f.Torch)
	}
}

// compareLinks finds those that are far slower than the rest, as a ring runs at the pace of its slowest.
func (r *Report) compareLinks() {
	if len(r.Links) < 3 {
		return
	}
	usual := medianLink(r.Links).Bandwidth
	for _, link := range r.Links {
		if link.Bandwidth < usual/4 {
			r.add(Finding{Warning, "network", []string{link.From},
				fmt.Sprintf("its link to %s carries %s, and the median link %s", link.To, rate(link.Bandwidth), rate(usual)),
				"check the interfaces of both, and what else runs there"})
		}
	}
}

// compareMachines blames the machines that differ from most others.
func (r *Report) compareMachines() {
	const sameEverywhere = "use one environment or image on all machines"
	for _, c := range []struct {
		check, name, remedy string
		value               func(Machine) string
		mustMatch           bool // in its first two numbers
	}{
		{"muster", "muster", "copy one binary to all machines", func(m Machine) string { return m.Muster }, false},
		{"python", "Python", sameEverywhere, func(m Machine) string { return m.Python }, true},
		{"torch", "torch", sameEverywhere, func(m Machine) string { return m.Torch }, true},
		{"driver", "the GPU driver", "ask for machines with one driver", func(m Machine) string { return m.Driver }, false},
		{"gpus", "the number of GPUs", "ask for as many on each machine, and see whether nvidia-smi has lost one",
			func(m Machine) string { return fmt.Sprint(len(m.GPUs)) }, false},
	} {
		groups := groupHosts(r.Machines, c.value)
		usual := groups[0]
		for _, odd := range groups[1:] {
			level := Warning
			if c.mustMatch && release(odd.value) != release(usual.value) {
				level = Problem
			}
			what := fmt.Sprintf("%s is %s, but %s on %s", c.name, cmp.Or(odd.value, "missing"), cmp.Or(usual.value, "missing"), names(usual.hosts))
			r.add(Finding{level, c.check, odd.hosts, what, c.remedy})
		}
	}
}

// release cuts a version down to its first two numbers.
func release(version string) string {
	parts := strings.SplitN(version, ".", 3)
	return strings.Join(parts[:min(2, len(parts))], ".")
}

// hostGroup is the hosts that have one value.
type hostGroup struct {
	value string
	hosts []string
}

// groupHosts puts the largest group first.
func groupHosts(machines []Machine, value func(Machine) string) (groups []hostGroup) {
	index := map[string]int{}
	for _, m := range machines {
		v := value(m)
		if _, seen := index[v]; !seen {
			index[v] = len(groups)
			groups = append(groups, hostGroup{value: v})
		}
		groups[index[v]].hosts = append(groups[index[v]].hosts, m.Host)
	}
	slices.SortStableFunc(groups, func(a, b hostGroup) int { return len(b.hosts) - len(a.hosts) })
	return groups
}

// medianLink has the median latency and the median bandwidth.
func medianLink(links []Link) Link {
	var latencies, bandwidths []float64
	for _, link := range links {
		latencies, bandwidths = append(latencies, link.Latency), append(bandwidths, link.Bandwidth)
	}
	slices.Sort(latencies)
	slices.Sort(bandwidths)
	return Link{Latency: latencies[len(links)/2], Bandwidth: bandwidths[len(links)/2]}
}

// Unfinished is the report of a job that ended before rank 0 could give one. It is false where rank 0 did, and where the
// verdict is no news of the machines: the user has stopped the job, or given flags that make none.
func Unfinished(v job.Verdict) (Report, bool) {
	finding := Finding{Level: Problem, Check: "job", What: strings.Join(v.Lines, "\n"), Remedy: "any job would end so: mend that, or leave the machine out"}
	switch {
	case v.ExitCode == 0, v.Reason == job.ReasonRank && v.ExitCode == ExitProblem:
		return Report{}, false
	case v.Reason == job.ReasonSignal, v.Reason != job.ReasonRank && v.ExitCode == job.ExitUsage:
		return Report{}, false
	case v.Reason == job.ReasonTimeout:
		finding.Check, finding.What = "rendezvous", "the agents did not meet: "+finding.What
		finding.Remedy = "give all agents one state folder (MUSTER_DIR; under pyxis, srun --container-mount-home), or else one MUSTER_SECRET\n" +
			"let them through any firewall to the first machine, whose ports --port-range sets\n" +
			"if they are only slow to start, give a longer --start-timeout"
	}
	r := newReport()
	r.add(finding)
	return r, true
}
