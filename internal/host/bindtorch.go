package host

import (
	"fmt"
	"io/fs"
	"slices"
	"strconv"
)

// TorchBindings are the policies of torchrun's --numa-binding. Only the third keeps ranks apart.
var TorchBindings = []string{"node", "socket", "exclusive", "core-complex"}

// bindAsTorch gives rank i the CPUs that torch/numa/binding.py does, near GPU i, and fails where that does.
func bindAsTorch(fsys fs.FS, allowed []int, gpus []GPU, policy string, ranks int) ([][]int, error) {
	if ranks > len(gpus) {
		return nil, fmt.Errorf("local rank %d has no GPU to be near", len(gpus))
	}
	gpus = slices.Clone(gpus)
	for i, gpu := range gpus {
		if gpu.Address != "" {
			gpus[i].Node = max(gpu.Node, 0) // where the firmware names none
		}
	}
	sets := make([][]int, ranks)
	for rank := range sets {
		id := gpus[rank].Node
		if id < 0 {
			return nil, fmt.Errorf("the NUMA node of GPU %d is unknown; if this host has several models, set CUDA_DEVICE_ORDER=PCI_BUS_ID", rank)
		}
		cpus := nodeCPUs(fsys, allowed, id)
		if len(cpus) == 0 {
			return nil, fmt.Errorf("GPU %d is on NUMA node %d, where this process may use no CPU", rank, id)
		}
		// A node is divided among all its GPUs, also those that have no rank.
		place, sharers := countOn(gpus[:rank], id), countOn(gpus, id)
		switch policy {
		case "node":
			sets[rank] = cpus
		case "socket":
			socket := socketOf(fsys, cpus[0])
			sets[rank] = slices.DeleteFunc(slices.Clone(allowed), func(cpu int) bool { return socketOf(fsys, cpu) != socket })
		case "exclusive":
			cores := slices.Concat(topology(fsys, cpus)...)
			each, extra := len(cores)/sharers, len(cores)%sharers
			if each == 0 {
				return nil, fmt.Errorf("NUMA node %d has %d GPUs, but this process may use only %d of its cores", id, sharers, len(cores))
			}
			start := func(place int) int { return place*each + min(place, extra) }
			sets[rank] = slices.Sorted(slices.Values(slices.Concat(cores[start(place):start(place+1)]...)))
		case "core-complex":
			complexes := coreComplexes(fsys, cpus)
			sets[rank] = complexes[place%len(complexes)]
		}
	}
	return sets, nil
}

func countOn(gpus []GPU, node int) (count int) {
	for _, gpu := range gpus {
		if gpu.Node == node {
			count++
		}
	}
	return count
}

func socketOf(fsys fs.FS, cpu int) string {
	return read(fsys, fmt.Sprintf("sys/devices/system/cpu/cpu%d/topology/physical_package_id", cpu))
}

// coreComplexes groups CPUs by their last cache, the largest group first.
func coreComplexes(fsys fs.FS, cpus []int) (groups [][]int) {
	groupOf := map[string]int{}
	for _, cpu := range cpus {
		last, sharers := 0, ""
		caches, _ := fs.Glob(fsys, fmt.Sprintf("sys/devices/system/cpu/cpu%d/cache/index*", cpu))
		for _, cache := range caches {
			if level, _ := strconv.Atoi(read(fsys, cache+"/level")); level > last && read(fsys, cache+"/type") != "Instruction" {
				last, sharers = level, read(fsys, cache+"/shared_cpu_list")
			}
		}
		if _, known := groupOf[sharers]; !known {
			groupOf[sharers], groups = len(groups), append(groups, nil)
		}
		groups[groupOf[sharers]] = append(groups[groupOf[sharers]], cpu)
	}
	slices.SortStableFunc(groups, func(a, b []int) int { return len(b) - len(a) })
	return groups
}
