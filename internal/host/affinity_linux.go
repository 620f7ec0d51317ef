package host

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Affinity returns the mask of the main thread: another may be bound for the moment, to start a rank.
func Affinity() ([]int, error) {
	mask := unix.NewCPUSet(maxCPUs)
	if err := unix.SchedGetaffinityDynamic(os.Getpid(), mask); err != nil {
		return nil, fmt.Errorf("read the CPU affinity mask: %w", err)
	}
	var cpus []int
	for cpu := range maxCPUs {
		if mask.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}
