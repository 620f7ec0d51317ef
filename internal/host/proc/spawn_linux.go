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
	"github.com/muster/muster/internal/wire"
)

// A fork holds its thread until the child has called exec, so from manyChildren on, several start at once. For fewer,
// the threads would cost more than they save.
const spawners, manyChildren = 3, 8

// spawned is the outcome of one order.
type spawned struct {
	Started
	sharesGroup bool
}

// program identifies what a command runs.
type program struct{ dir, name string }

// runQueued starts the processes whose program has been read once. A fork stops the whole keeper until the child has
// called exec, so a program on a hung mount must block that read, on a goroutine of its own, and not the fork.
func (t *processTree) runQueued() {
	for ; len(t.queued) > 0; t.queued = t.queued[1:] {
		switch o := t.queued[0].Message.(type) {
		case signalOrder:
			t.signal(o)
		case spawnOrder:
			p := program{o.Command.Dir, o.Command.Args[0]}
			if _, begun := t.readable[p]; !begun {
				t.readable[p] = false
				go func() { preload(o.Command); t.preloaded <- p }()
			}
			if !t.readable[p] || !t.start(o) {
				return
			}
		}
	}
}

// start starts the first process of the queue, unless it has to wait for its fork server.
func (t *processTree) start(o spawnOrder) bool {
	for o.ForkServer != nil {
		if o.fork == nil {
			t.requestForks()
			o = t.queued[0].Message.(spawnOrder)
		}
		if !o.fork.answered {
			return false
		}
		if t.runForked(&o, t.queued[0].Body) {
			return true
		}
		t.queued[0].Message = o
	}
	t.fork(o.Process, t.queued[0].Body)
	return true
}

// requestForks asks for all the queued processes at once, so that they get ready side by side.
func (t *processTree) requestForks() {
	for i, queued := range t.queued {
		if o, isSpawn := queued.Message.(spawnOrder); isSpawn && o.ForkServer != nil && o.fork == nil {
			o.fork = t.requestFork(o.Process)
			t.queued[i].Message = o
		}
	}
}

// signalQueued applies a signal to the processes that have yet to start: it cancels them, or is queued behind them.
func (t *processTree) signalQueued(order signalOrder) {
	var kept, later []wire.Frame
	for _, f := range t.queued {
		if o, isSpawn := f.Message.(spawnOrder); isSpawn && order.names(o.ID) {
			if order.ends() {
				o.fork.cancel()
				f.Body.Release()
				t.report(Ended{ID: o.ID, Signal: order.Signal, Requested: true})
				continue
			}
			later = append(later, wire.Frame{Message: signalOrder{[]int{o.ID}, order.Signal}})
		}
		kept = append(kept, f)
	}
	t.queued = append(kept, later...)
}

func (t *processTree) fork(p Process, files *wire.Blob) {
	t.spawns++
	if t.spawns == manyChildren {
		runtime.GOMAXPROCS(spawners + 1)
	}
	if t.forking == spawners {
		t.started(<-t.spawned)
	}
	t.forking++
	go func() {
		outcome := spawned{Started{ID: p.ID}, p.Group != 0}
		outcome.PID, outcome.Failure = spawn(p, files.Files())
		files.Release()
		t.spawned <- outcome
	}()
}

func (t *processTree) started(outcome spawned) {
	t.forking--
	if outcome.Failure == nil {
		t.children[outcome.PID] = &child{id: outcome.ID, sharesGroup: outcome.sharesGroup}
		t.ownGroups[outcome.PID] = !outcome.sharesGroup
	}
	t.report(outcome.Started)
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
