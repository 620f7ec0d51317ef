package pmi

import (
	"fmt"
	"hash/fnv"
)

// SharedMemory returns a glob pattern for the segments that MPICH 5 leaves behind when ranks of the named job end
// without finalizing. Remove them on each host once the ranks there are dead.
func SharedMemory(jobName string) string {
	world := fnv.New32a()
	world.Write([]byte(jobName))
	return fmt.Sprintf("/dev/shm/mpich_*_%x_*", world.Sum32())
}
