package state

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// A Process identifies the writer of a file, among all machines and despite the reuse of process ids.
type Process struct {
	Host      string `json:"host"`
	Boot      string `json:"boot"`
	Namespace string `json:"pid_namespace"`
	PID       int    `json:"pid"`
	Start     string `json:"start"` // clock ticks after boot
}

var self = sync.OnceValue(func() Process {
	p := Process{PID: os.Getpid()}
	p.Host, _ = os.Hostname()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	p.Boot = string(bytes.TrimSpace(boot))
	p.Namespace, _ = os.Readlink("/proc/self/ns/pid")
	// A /proc mounted for another pid namespace tells of other processes than those that we can name.
	if seen, _ := os.Readlink("/proc/self"); seen == strconv.Itoa(p.PID) {
		p.Start, _ = started(p.PID)
	}
	return p
})

// Local reports whether p ran on this host, since its last boot.
func (p Process) Local() bool {
	return p.Host == self().Host && p.Boot == self().Boot
}

// gone reports whether p, which wrote a file at the given time, has certainly ended. Of a process on another
// host or in another container that cannot be known.
func (p Process) gone(wrote time.Time) bool {
	me := self()
	switch {
	case p.Host != me.Host || p.PID <= 0:
		return false
	case p.Boot != me.Boot:
		// A file from after our boot is that of another machine with our name.
		return wrote.Before(bootTime())
	case p.Namespace != me.Namespace:
		return false
	case syscall.Kill(p.PID, 0) == syscall.ESRCH:
		return true
	case p.Start == "" || me.Start == "":
		return false
	}
	start, zombie := started(p.PID)
	return zombie || start != "" && start != p.Start
}

// started returns a process's start time, or "" if it is not to be had, and whether it only awaits its parent.
func started(pid int) (ticks string, zombie bool) {
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	// The command's name, in parentheses, may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	const state, threads, startTime = 0, 17, 19
	if len(fields) <= startTime {
		return "", false
	}
	return fields[startTime], fields[state] == "Z" && fields[threads] == "1"
}

// bootTime returns the zero time if it is unknown.
func bootTime() time.Time {
	text, _ := os.ReadFile("/proc/uptime")
	seconds, _, _ := strings.Cut(string(text), " ")
	up, err := time.ParseDuration(seconds + "s")
	if err != nil {
		return time.Time{}
	}
	return time.Now().Add(-up)
}
