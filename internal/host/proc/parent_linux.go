package proc

import (
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// parent is what this program knows of its own children, so that it can tell a dead keeper's orphans from the rest.
var parent struct {
	sync.Mutex
	keepers []int
	// A shell that runs `exec muster` leaves us its other children, which are not ours to touch.
	inherited []int
}

var becomeSubreaper = sync.OnceFunc(func() {
	unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	if isChild(unix.P_ALL, 0) {
		parent.inherited = append(ownChildren(), childrenOf(processTable()).below(os.Getpid())...)
	}
	if os.Getpid() == 1 {
		go reapAsInit()
	}
})

func startKeeper(socket *os.File) (int, error) {
	becomeSubreaper()
	parent.Lock()
	defer parent.Unlock()
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return 0, err
	}
	defer null.Close()
	pid, err := syscall.ForkExec("/proc/self/exe", []string{KeeperName}, &syscall.ProcAttr{
		Env:   append([]string{"GOMAXPROCS=1"}, os.Environ()...),
		Files: []uintptr{socket.Fd(), null.Fd(), 2},
		Sys:   &syscall.SysProcAttr{Setpgid: true}, // a signal to our group must not take both of us
	})
	if err == nil {
		parent.keepers = append(parent.keepers, pid)
	}
	return pid, err
}

// awaitKeeper reaps a keeper. If it did not end well, we have adopted its children, and kill them.
func awaitKeeper(pid int) (status syscall.WaitStatus) {
	for {
		if _, err := syscall.Wait4(pid, &status, 0, nil); err != syscall.EINTR {
			break
		}
	}
	parent.Lock()
	parent.keepers = slices.DeleteFunc(parent.keepers, func(keeper int) bool { return keeper == pid })
	parent.Unlock()
	for giveUp := time.Now().Add(killTimeout); status != 0 && time.Now().Before(giveUp) && killOrphans(); {
		time.Sleep(time.Millisecond)
	}
	return status
}

// killOrphans reports whether there were any. It locks for one pass only: an orphan that is stuck in the kernel must
// not keep the next keeper from starting.
func killOrphans() bool {
	parent.Lock()
	defer parent.Unlock()
	killed, _ := killChildren(isOrphan, nil)
	for _, orphan := range killed {
		syscall.Wait4(orphan, nil, syscall.WNOHANG|syscall.WALL, nil)
	}
	return len(killed) > 0
}

func isOrphan(pid int) bool {
	return !slices.Contains(parent.keepers, pid) && !slices.Contains(parent.inherited, pid)
}

// reapAsInit does the duty of a container's first process: it collects the orphans that are not the job's.
func reapAsInit() {
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	for range exits {
		parent.Lock()
		for _, p := range processTable() {
			if p.Parent == 1 && p.State == 'Z' && !slices.Contains(parent.keepers, p.PID) {
				syscall.Wait4(p.PID, nil, syscall.WNOHANG, nil)
			}
		}
		parent.Unlock()
	}
}

// killChildren kills those of our own children that choose accepts. Only they are safe to kill by pid: until we
// reap one, its pid cannot become another's. denied tells of one that has changed its user.
//
// A child's group goes with it if we made that, or it is in another session, and so can hold no process that is not
// ours. That catches a process which forks and exits faster than /proc can be read.
func killChildren(choose func(pid int) bool, ownGroups map[int]bool) (killed []int, denied bool) {
	session, _ := unix.Getsid(0)
	for _, pid := range ownChildren() {
		if !isChild(unix.P_PID, pid) || !choose(pid) {
			continue
		}
		group, _ := unix.Getpgid(pid)
		if its, err := unix.Getsid(pid); err == nil && group > 1 && (its != session || ownGroups[group]) {
			syscall.Kill(-group, syscall.SIGKILL)
		}
		if syscall.Kill(pid, syscall.SIGKILL) == nil {
			killed = append(killed, pid)
		} else {
			denied = true
		}
	}
	return killed, denied
}

// ownChildren prefers the kernel's lists, if it keeps them, to the table: a /proc that is mounted with hidepid conceals
// even our own child if that has made itself undumpable, as ssh-agent does.
func ownChildren() (pids []int) {
	lists, _ := filepath.Glob("/proc/self/task/*/children")
	if len(lists) == 0 {
		return childrenOf(processTable())[os.Getpid()]
	}
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for word := range strings.FieldsSeq(string(text)) {
			if pid, err := strconv.Atoi(word); err == nil {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// isChild asks the kernel, since /proc may be that of another pid namespace.
func isChild(kind, pid int) bool {
	var info unix.Siginfo
	return unix.Waitid(kind, pid, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) == nil
}
