package agent

import (
	"context"
	"errors"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/observe/status"
)

// gpuTime leaves room for the rest of a probe, for which the leader waits 5 seconds.
const gpuTime = 2 * time.Second

// gpuQuery keeps queries from piling up behind a faulty GPU, which can make them unkillable.
var gpuQuery singleflight.Group

// gpusWork reports whether ranks that use CUDA may be waiting for kernels that advance. Their threads cannot tell:
// they wait alike for a long computation and for a NCCL kernel whose peer never comes. Nor can a GPU's load, which is
// full in both cases. Its memory traffic can.
func gpusWork(subjects []subject) bool {
	users := slices.DeleteFunc(slices.Clone(subjects), func(s subject) bool {
		return !slices.ContainsFunc(s.usage.PIDs, func(pid int) bool { return proc.HasLoaded(pid, "/libcuda.") })
	})
	if len(users) == 0 {
		return false
	}
	select {
	case answer := <-gpuQuery.DoChan("", func() (any, error) { return gpuMemoryIsBusy() }):
		if answer.Err == nil {
			return answer.Val == true
		}
	case <-time.After(gpuTime):
	}
	// Missing a hang does less harm than ending a job that works.
	return slices.ContainsFunc(users, func(s subject) bool { return s.State == status.Running })
}

// gpuMemoryIsBusy asks nvidia-smi, as a static binary cannot load NVIDIA's library. A GPU in MIG mode has no figure,
// which is an error. So is a GPU with no memory of its own, such as GB10, whose figure is always 0.
func gpuMemoryIsBusy() (bool, error) {
	ctx, cancel := context.WithTimeout(context.Background(), gpuTime)
	defer cancel()
	out, err := exec.CommandContext(ctx, "nvidia-smi", "--query-gpu=utilization.memory,memory.total", "--format=csv,noheader,nounits").Output()
	if err != nil {
		return false, err
	}
	for line := range strings.Lines(strings.TrimSpace(string(out))) {
		figure, total, _ := strings.Cut(strings.TrimSpace(line), ", ")
		if percent, err := strconv.Atoi(figure); percent > 0 || err != nil {
			return percent > 0, err
		}
		if strings.HasPrefix(total, "[") { // [N/A] or [Not Supported]
			return false, errors.ErrUnsupported
		}
	}
	return false, nil
}
