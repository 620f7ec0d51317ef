package doctor

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// healthy is the facts of a cluster with nothing wrong.
func healthy(machines int) (all []facts) {
	for i := range machines {
		host, next := fmt.Sprint("n", i), fmt.Sprint("n", (i+1)%machines)
		all = append(all, facts{
			Machine: Machine{
				Host: host, Agents: 1, Ranks: 1, StateShared: true, CPUs: 64, GPUs: make([]GPU, 8), Memory: 512 * gib,
				SharedMemory: 256 * gib, OpenFiles: 1 << 20, LockedMemory: unlimited, AddressSpace: unlimited, RDMA: true,
				Ptrace: ptraceDescendants, Muster: "v1", Python: "3.12.3", Torch: "2.14.0+cu130", Driver: "580.65.06",
			},
			Nodes: []int{i}, PerNode: 8, Link: &Link{From: host, To: next, Latency: 2e-5, Bandwidth: 3e9},
		})
	}
	return all
}

func summary(r Report) string {
	var findings []string
	for _, f := range r.Findings {
		findings = append(findings, fmt.Sprint(f.Level, " ", f.Check, " ", f.Hosts))
	}
	return strings.Join(findings, "; ")
}

func TestEachFaultOfOneMachineIsFound(t *testing.T) {
	for _, c := range []struct {
		harm func(*facts)
		want string
	}{
		{func(*facts) {}, ""},
		{func(f *facts) { f.PerNodeError, f.GPUs = "no GPU found", nil }, "warning gpus [n1]; problem ranks [n1]"},
		{func(f *facts) { f.GPUs = f.GPUs[:7] }, "warning gpus [n1]; warning gpus [n1]"},
		{func(f *facts) { f.CPUs = 1 }, "warning cpus [n1]"},
		{func(f *facts) { f.Memory = gib }, "warning memory [n1]"},
		{func(f *facts) { f.OOMGroup = true }, "warning memory [n1]"},
		{func(f *facts) { f.AddressSpace = 64 * gib }, "warning address_space [n1]"},
		{func(f *facts) { f.LockedMemory = 8 * mib }, "warning locked_memory [n1]"},
		{func(f *facts) { f.LockedMemory, f.RDMA = 8*mib, false }, ""},
		{func(f *facts) { f.SharedMemory = dockerShm }, "problem shared_memory [n1]"},
		{func(f *facts) { f.SharedMemory = 512 * mib }, "warning shared_memory [n1]"},
		{func(f *facts) { f.SharedMemory = unlimited }, ""},
		{func(f *facts) { f.OpenFiles = 64 }, "problem open_files [n1]"},
		{func(f *facts) { f.Ptrace = ptraceNone }, "warning ptrace [n1]"},
		{func(f *facts) { f.StateShared = false }, "warning state_folder [n1]"},
		{func(f *facts) { f.StateError = "read-only" }, "warning state_folder [n1]"},
		{func(f *facts) { f.Link.Bandwidth = 1e8 }, "warning network [n1]"},
		{func(f *facts) { f.Link, f.LinkError = nil, "no answer" }, "problem network [n1]"},
		{func(f *facts) { f.Muster = "v2" }, "warning muster [n1]"},
		{func(f *facts) { f.Python = "3.12.9" }, "warning python [n1]"},
		{func(f *facts) { f.Python = "3.13.3" }, "problem python [n1]"},
		{func(f *facts) { f.Torch = "" }, "problem torch [n1]"},
		{func(f *facts) { f.TorchForCPU = true }, "warning torch [n1]"},
		{func(f *facts) { f.Driver = "570.86.15" }, "warning driver [n1]"},
		{func(f *facts) { f.Nodes, f.Agents = []int{1, 3}, 2 }, "problem ranks []"},
	} {
		all := healthy(3)
		c.harm(&all[1])
		r := judge(Request{PerNode: "gpu"}, all)
		if got := summary(r); got != c.want || r.OK == strings.Contains(got, "problem") {
			t.Errorf("found %q, want %q:\n%s", got, c.want, r.text())
		}
		if slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Remedy == "" }) {
			t.Errorf("%s lacks a remedy", c.want)
		}
	}
}

func TestALargeClustersReportFitsAScreen(t *testing.T) {
	all := healthy(1000)
	for i := range all {
		all[i].OpenFiles, all[i].OOMGroup, all[i].SharedMemory = 4096, true, int64(i+1)*gib
	}
	r := judge(Request{PerNode: "gpu"}, all)
	if last := r.Findings[len(r.Findings)-1]; len(r.Findings) != 2 || last.Check != "open_files" || len(last.Hosts) != 1 {
		t.Errorf("only the leader's machine needs a descriptor for each rank, but found %s", summary(r))
	}
	if text := r.text(); len(text) > 1500 || !strings.Contains(text, "warning on n0, n1, n2, n3, and 996 more: memory.oom.group") {
		t.Error(text)
	}
}

// If two machines took their links in orders that conflict, each would wait for the other.
func TestTheRingIsMeasuredInThreeRounds(t *testing.T) {
	for machines := 1; machines < 12; machines++ {
		left, measured := make([][]int, machines), 0
		for m := range left {
			left[m] = linksOf(m, machines)
		}
		for range 3 {
			before := slices.Clone(left)
			for from, links := range before {
				to := (from + 1) % machines
				if len(links) > 0 && len(before[to]) > 0 && links[0] == from && before[to][0] == from {
					left[from], left[to] = links[1:], before[to][1:]
					measured++
				}
			}
		}
		if len(slices.Concat(left...)) > 0 || machines > 2 && measured != machines {
			t.Errorf("%d machines: %d links measured, and %v left", machines, measured, left)
		}
	}
}
