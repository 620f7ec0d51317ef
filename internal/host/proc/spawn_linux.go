package proc

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/job"
)

// A fork holds its thread until the child has called exec, so from manyChildren on, several start at once. For fewer,
// the threads would cost more than they save.
const spawners, manyChildren = 3, 8

// spawned is the outcome of one order.
type spawned struct {
	Started
	sharesGroup bool
}

// passedDown is the run of descriptors from 3 upwards that the user left open for the children.
var passedDown = sync.OnceValue(func() (fds []uintptr) {
	for fd := uintptr(3); ; fd++ {
		if flags, err := unix.FcntlInt(fd, unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC != 0 {
			return fds
		}
		fds = append(fds, fd)
	}
})

// spawn may run on any thread. A child's parent-death signal follows the thread that forked it, but a thread ends
// only with a goroutine that is locked to it, and a keeper leaves none so.
func spawn(p Process, files []*os.File) (int, *job.Failed) {
	path, failure := lookPath(p.Command)
	if failure != nil {
		return 0, failure
	}
	attr := &syscall.ProcAttr{
		Dir:   p.Command.Dir,
		Env:   p.Command.Env,
		Files: []uintptr{files[0].Fd(), files[1].Fd(), files[2].Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: p.Detached, Setpgid: !p.Detached, Pgid: p.Group, Pdeathsig: syscall.SIGKILL},
	}
	if p.ExtraFile != "" {
		attr.Files = append(append(attr.Files, passedDown()...), files[3].Fd())
		attr.Env = append(attr.Env, p.ExtraFile+"="+strconv.Itoa(len(attr.Files)-1))
	}
	if len(p.CPUs) > 0 { // the child inherits this thread's mask, so even its first thread is bound
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		before, mask := unix.NewCPUSet(1<<13), unix.NewCPUSet(1<<13)
		for _, cpu := range p.CPUs {
			mask.Set(cpu)
		}
		unix.SchedGetaffinityDynamic(0, before)
		defer unix.SchedSetaffinityDynamic(0, before)
		if err := unix.SchedSetaffinityDynamic(0, mask); err != nil {
			return 0, cannot(job.ExitInternal, p.Command, fmt.Sprintf("binding it to CPUs %v: %v", p.CPUs, err))
		}
	}
	pid, err := syscall.ForkExec(path, p.Command.Args, attr)
	if err != nil {
		return 0, explain(p.Command, path, err)
	}
	return pid, nil
}
