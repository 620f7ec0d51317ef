package host

import (
	"testing"
	"testing/fstest"
)

func TestMemoryIsTheLowestLimitAbove(t *testing.T) {
	fsys := fstest.MapFS{
		"proc/meminfo":                           {Data: []byte("MemTotal:       8192 kB\nMemFree:  1 kB\n")},
		"proc/self/cgroup":                       {Data: []byte("0::/job/step/task\n")},
		"proc/self/mountinfo":                    {Data: []byte("30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")},
		"sys/fs/cgroup/job/step/task/memory.max": {Data: []byte("max\n")},
	}
	if got := memory(fsys); got != 8<<20 {
		t.Errorf("without a limit: %d", got)
	}
	fsys["sys/fs/cgroup/job/memory.max"] = &fstest.MapFile{Data: []byte("4096\n")}
	if got := memory(fsys); got != 4096 {
		t.Errorf("with the job's limit: %d", got)
	}
}
