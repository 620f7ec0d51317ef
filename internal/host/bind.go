package host

import (
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
)

// maxCPUs is the most that Linux can be built for.
const maxCPUs = 8192

// Bind returns the CPUs for each of this host's ranks, all inside this process's affinity mask. The sets are
// disjoint unless ranks outnumber CPUs, and a core's threads stay together unless ranks outnumber cores.
//
// The policy "cores" gives all ranks an even share. "numa" first spreads the ranks over the memory nodes, so that
// no rank straddles two, or gives each whole nodes if there are enough. Under both, ranks that each have one of the
// GPUs that env shows share the cores of their GPU's node instead. torchrun's policies are in bindtorch.go.
func Bind(policy string, ranks int, env []string) ([][]int, error) {
	allowed, err := Affinity()
	if err != nil {
		return nil, err
	}
	gpus, noGPUs := VisibleGPUs(env)
	if !slices.Contains(TorchBindings, policy) {
		return bind(root(), allowed, gpus, policy, ranks)
	}
	var sets [][]int
	if err = noGPUs; err == nil {
		sets, err = bindAsTorch(root(), allowed, gpus, policy, ranks)
	}
	if err != nil {
		return nil, fmt.Errorf("--numa-binding %s: %w", policy, err)
	}
	return sets, nil
}

// A core is the threads of one physical core; a node, the cores that share a memory controller.
type (
	core = []int
	node = []core
)

func bind(fsys fs.FS, allowed []int, gpus []GPU, policy string, ranks int) ([][]int, error) {
	if policy != "cores" && policy != "numa" {
		return nil, fmt.Errorf("unknown binding policy %q: use cores or numa", policy)
	}
	if ranks < 0 {
		return nil, fmt.Errorf("cannot bind %d ranks", ranks)
	}
	if sets := nearGPUs(fsys, allowed, gpus, ranks); sets != nil {
		return sets, nil
	}
	nodes := topology(fsys, allowed)
	if policy == "cores" {
		return share(slices.Concat(nodes...), ranks), nil
	}
	if ranks <= len(nodes) {
		whole := make([][]int, len(nodes))
		for i, n := range nodes {
			whole[i] = slices.Concat(n...)
		}
		return deal(whole, ranks), nil
	}
	var sets [][]int
	for i, count := range apportion(nodes, ranks) {
		sets = append(sets, share(nodes[i], count)...)
	}
	return sets, nil
}

// nearGPUs gives rank i a share of the node of GPU i. It returns nil where that is no guide: a rank has no GPU, a lone
// rank may use several, or a GPU's node is unknown or has too few of the allowed CPUs.
func nearGPUs(fsys fs.FS, allowed []int, gpus []GPU, ranks int) [][]int {
	if ranks > len(gpus) || ranks == 1 && len(gpus) > 1 {
		return nil
	}
	ranksOn := map[int][]int{}
	for rank, gpu := range gpus[:ranks] {
		ranksOn[gpu.Node] = append(ranksOn[gpu.Node], rank)
	}
	sets := make([][]int, ranks)
	for id, neighbours := range ranksOn {
		cpus := nodeCPUs(fsys, allowed, id)
		if len(cpus) < len(neighbours) {
			return nil
		}
		for i, set := range share(slices.Concat(topology(fsys, cpus)...), len(neighbours)) {
			sets[neighbours[i]] = set
		}
	}
	return sets
}

// nodeCPUs returns the allowed CPUs of a NUMA node. A kernel that knows no nodes has all its CPUs on node 0.
func nodeCPUs(fsys fs.FS, allowed []int, id int) []int {
	if id == 0 && read(fsys, "sys/devices/system/node/online") == "" {
		return allowed
	}
	cpus := cpuList(read(fsys, fmt.Sprintf("sys/devices/system/node/node%d/cpulist", id)))
	return slices.DeleteFunc(cpus, func(cpu int) bool { return !slices.Contains(allowed, cpu) })
}

// apportion says how many ranks each node takes: the next rank always goes where it gets the most CPUs.
func apportion(nodes []node, ranks int) []int {
	counts, cpus := make([]int, len(nodes)), make([]int, len(nodes))
	for i, n := range nodes {
		cpus[i] = len(slices.Concat(n...))
	}
	for range ranks {
		best := 0
		for i := range nodes {
			if cpus[i]*(counts[best]+1) > cpus[best]*(counts[i]+1) {
				best = i
			}
		}
		counts[best]++
	}
	return counts
}

// share divides cores among ranks.
func share(cores []core, ranks int) [][]int {
	if ranks <= len(cores) {
		return deal(cores, ranks)
	}
	var threads [][]int
	for _, cpu := range slices.Concat(cores...) {
		threads = append(threads, []int{cpu})
	}
	if ranks <= len(threads) {
		return deal(threads, ranks)
	}
	sets := make([][]int, ranks)
	for rank := range sets {
		sets[rank] = slices.Clone(threads[rank%len(threads)])
	}
	return sets
}

// deal gives each rank a run of at least one unit. The remainder is spread out, so that half the ranks end at half
// the units, where the next socket begins.
func deal(units [][]int, ranks int) [][]int {
	sets := make([][]int, ranks)
	for rank := range sets {
		sets[rank] = slices.Concat(units[rank*len(units)/ranks : (rank+1)*len(units)/ranks]...)
		slices.Sort(sets[rank])
	}
	return sets
}

// topology arranges the allowed CPUs. Those that the kernel's files leave out count as cores of one more node.
func topology(fsys fs.FS, allowed []int) []node {
	var unplaced [maxCPUs]bool
	for _, cpu := range allowed {
		unplaced[cpu] = true
	}
	var nodes []node
	addNode := func(cpus []int) {
		var n node
		for _, cpu := range cpus {
			if !unplaced[cpu] {
				continue
			}
			var c core
			siblings := cpuList(read(fsys, fmt.Sprintf("sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu)))
			for _, thread := range append(siblings, cpu) {
				if unplaced[thread] {
					c, unplaced[thread] = append(c, thread), false
				}
			}
			n = append(n, c)
		}
		if n != nil {
			nodes = append(nodes, n)
		}
	}
	for _, id := range cpuList(read(fsys, "sys/devices/system/node/online")) {
		addNode(cpuList(read(fsys, fmt.Sprintf("sys/devices/system/node/node%d/cpulist", id))))
	}
	addNode(allowed)
	return nodes
}

// cpuList parses the kernel's lists such as "0-3,8", and returns nothing for any other text.
func cpuList(text string) []int {
	var list []int
	for part := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.Atoi(from)
		last, err2 := strconv.Atoi(to)
		if err1 != nil || err2 != nil || last >= maxCPUs {
			return nil
		}
		for n := first; n <= last; n++ {
			list = append(list, n)
		}
	}
	return list
}
