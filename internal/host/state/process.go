package state

import (
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/proc"
)

// A Process identifies the writer of a file, among all hosts and despite the reuse of process ids.
type Process struct {
	Host      string `json:"host"`
	Boot      string `json:"boot"`
	Namespace string `json:"pid_namespace"`
	PID       int    `json:"pid"`
	Start     string `json:"start"` // clock ticks after boot
}

var self = sync.OnceValue(func() Process {
	p := Process{PID: os.Getpid(), Boot: host.BootID()}
	p.Host, _ = os.Hostname()
	p.Namespace, _ = os.Readlink("/proc/self/ns/pid")
	// A /proc mounted for another pid namespace tells of other processes than those that we can name.
	if seen, _ := os.Readlink("/proc/self"); seen == strconv.Itoa(p.PID) {
		p.Start, _ = proc.StartTime(p.PID)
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
		// A file from after our boot is that of another host with our name.
		return wrote.Before(bootTime())
	case p.Namespace != me.Namespace:
		return false
	case syscall.Kill(p.PID, 0) == syscall.ESRCH:
		return true
	case p.Start == "" || me.Start == "":
		return false
	}
	start, zombie := proc.StartTime(p.PID)
	return zombie || start != "" && start != p.Start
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
