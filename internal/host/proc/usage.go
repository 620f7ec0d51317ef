package proc

import (
	"fmt"
	"os"
	"strconv"
	"time"
)

// clockTick is the unit of times in /proc, on every Linux that Go supports.
const clockTick = 10 * time.Millisecond

// Usage is what a process and its descendants have used.
type Usage struct {
	PIDs     []int // parents first
	CPU      time.Duration
	Memory   int64 // resident
	IO       int64 // bytes read and written
	Stopped  bool  // some process is
	Runnable []int // the threads that are on a CPU, or waiting for one
}

// Measure returns the usage below each of the processes.
func Measure(pids []int) []Usage {
	table := processTable()
	stats, tree := map[int]procStat{}, childrenOf(table)
	for _, p := range table {
		stats[p.PID] = p
	}
	usages := make([]Usage, len(pids))
	for i, root := range pids {
		if _, alive := stats[root]; !alive {
			continue
		}
		u := &usages[i]
		u.PIDs = append([]int{root}, tree.below(root)...)
		for _, pid := range u.PIDs {
			u.CPU += stats[pid].cpu
			u.Memory += stats[pid].resident
			u.Stopped = u.Stopped || stats[pid].State == 'T'
			var read, written int64
			if data, err := os.ReadFile(file(pid, "io")); err == nil {
				fmt.Sscanf(string(data), "rchar: %d\nwchar: %d", &read, &written)
			}
			u.IO += read + written
			threads, _ := os.ReadDir(file(pid, "task"))
			for _, entry := range threads {
				tid, _ := strconv.Atoi(entry.Name())
				if thread, ok := readStat(tid, file(pid, "task", entry.Name(), "stat")); ok && thread.State == 'R' {
					u.Runnable = append(u.Runnable, tid)
				}
			}
		}
	}
	return usages
}
