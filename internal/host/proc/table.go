package proc

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"time"
)

// procStat is a process as /proc shows it.
type procStat struct {
	PID, Parent, Group  int
	State               byte          // R, S, D, T, Z…
	caught              uint64        // the signals that it has handlers for, SIGHUP in bit 0
	cpu                 time.Duration // with that of the children it has reaped
	resident            int64
	threads, startTicks int
}

func readStat(pid int, path string) (procStat, bool) {
	data, err := os.ReadFile(path)
	// The fields count from the third, after the program's name, which may hold anything.
	fields := strings.Fields(string(data[bytes.LastIndexByte(data, ')')+1:]))
	if err != nil || len(fields) < 32 {
		return procStat{}, false
	}
	number := func(field int) int { n, _ := strconv.Atoi(fields[field-3]); return n }
	return procStat{
		PID: pid, State: fields[0][0], Parent: number(4), Group: number(5), caught: uint64(number(34)),
		cpu:      time.Duration(number(14)+number(15)+number(16)+number(17)) * clockTick,
		resident: int64(number(24) * os.Getpagesize()), threads: number(20), startTicks: number(22),
	}, true
}

// StartTime returns when a process started, in clock ticks after boot, or "" if that cannot be read. A zombie has no
// thread left, and only awaits its parent.
func StartTime(pid int) (ticks string, zombie bool) {
	stat, ok := readStat(pid, file(pid, "stat"))
	if !ok {
		return "", false
	}
	return strconv.Itoa(stat.startTicks), stat.State == 'Z' && stat.threads == 1
}

func processTable() []procStat {
	entries, _ := os.ReadDir("/proc")
	var table []procStat
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if stat, ok := readStat(pid, file(pid, "stat")); ok {
				table = append(table, stat)
			}
		}
	}
	return table
}

// childMap has the children of each process.
type childMap map[int][]int

func childrenOf(table []procStat) childMap {
	t := childMap{}
	for _, p := range table {
		t[p.Parent] = append(t[p.Parent], p.PID)
	}
	return t
}

// below lists the processes below one, parents first, and takes them out of the map: the table is no snapshot, so
// it could hold a cycle.
func (t childMap) below(pid int) []int {
	found := []int{pid}
	for i := 0; i < len(found); i++ {
		found = append(found, t[found[i]]...)
		delete(t, found[i])
	}
	return found[1:]
}

// Rename sets the name that ps shows, which after an exec of /proc/self/exe is "exe".
func Rename(name string) { os.WriteFile("/proc/self/comm", []byte(name), 0) }
