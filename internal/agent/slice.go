package agent

import (
	"slices"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/job"
)

// This file deals a host's GPUs and CPUs to the gangs that share it. It runs off the loop.

func sharesHost(view job.LocalView) bool { return view.HostSize > view.LocalSize }

// takeSlice has the program see its gang's GPUs alone, and returns the CPUs of each of the share's ranks, or nil to
// leave them unbound.
func (a *Agent) takeSlice(view job.LocalView, program *job.Command) ([][]int, error) {
	var hostEnv []string
	program.Env, hostEnv = a.sliceGPUs(view, program.Env)
	policy := a.Spec.Bind
	if policy == "none" {
		if all, _ := host.Affinity(); !sharesHost(view) || view.CPUSize > len(all) || view.CPUSize == view.Count {
			return nil, nil
		}
		policy = "cores"
	}
	sets, err := host.Bind(policy, view.CPUSize, hostEnv)
	if err != nil {
		return nil, err
	}
	sets = sets[view.CPUFirst:][:view.Count]
	if a.Spec.Bind == "none" { // the ranks move freely within the slice
		sets = slices.Repeat([][]int{slices.Concat(sets...)}, view.Count)
	}
	return sets, nil
}

// shareSlice is takeSlice for spawned ranks, which all get the whole of their parent's.
func (a *Agent) shareSlice(parent job.LocalView, ranks int, program *job.Command) ([][]int, error) {
	if parent.Count == 0 {
		return nil, nil
	}
	sets, err := a.takeSlice(parent, program)
	if sets == nil {
		return nil, err
	}
	return slices.Repeat([][]int{slices.Compact(slices.Sorted(slices.Values(slices.Concat(sets...))))}, ranks), nil
}

// sliceGPUs returns the variables of a gang, and those under which GPU i is near rank i among all of the host's.
func (a *Agent) sliceGPUs(view job.LocalView, env []string) (gangEnv, hostEnv []string) {
	if !sharesHost(view) || a.OwnGPUs {
		return env, env
	}
	gpus, err := host.GPUs(env)
	if err != nil {
		return env, env
	}
	each := gpus / view.HostSize
	if each > 0 {
		return host.ChooseGPUs(env, steps(view.HostFirst*each, view.LocalSize*each, 1, gpus)),
			host.ChooseGPUs(env, steps(0, view.HostSize, each, gpus))
	}
	if view.HostFirst+view.LocalFirst == 0 {
		a.toldOfGPUs.Do(func() {
			a.notice("%s has fewer GPUs (%d) than ranks (%d), so its roles share them", a.Host, gpus, view.HostSize)
		})
	}
	return host.ChooseGPUs(env, steps(view.HostFirst, min(view.LocalSize, gpus), 1, gpus)), env
}

// steps counts from first, and wraps around at limit.
func steps(first, count, step, limit int) []int {
	numbers := make([]int, count)
	for i := range numbers {
		numbers[i] = (first + i*step) % limit
	}
	return numbers
}
