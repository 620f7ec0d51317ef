package host

import (
	"fmt"
	"io/fs"
	"strconv"
)

// Memory returns how many bytes this process and the others in its cgroup may use: the host's memory, or the lowest
// limit of the cgroup and its ancestors. It is 0 without /proc.
func Memory() int64 { return memory(root()) }

func memory(fsys fs.FS) (bytes int64) {
	fmt.Sscanf(read(fsys, "proc/meminfo"), "MemTotal: %d kB", &bytes)
	bytes <<= 10
	dirs, v2 := cgroupDirs(fsys, "memory")
	file := "/memory.limit_in_bytes"
	if v2 {
		file = "/memory.max"
	}
	for _, dir := range dirs {
		if limit, err := strconv.ParseInt(read(fsys, dir+file), 10, 64); err == nil {
			bytes = min(bytes, limit)
		}
	}
	return bytes
}
