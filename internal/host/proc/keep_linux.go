package proc

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// sweepTime bounds the wait for processes that SIGKILL does not end.
const sweepTime = time.Minute

type child struct {
	id          int
	sharesGroup bool
	told        []syscall.Signal
}

// family is a keeper's own state. One goroutine has it, so a child is never reaped between a look and a signal,
// and its pid is never another's.
type family struct {
	conn      *wire.Conn
	children  map[int]*child         // by pid
	told      map[int]syscall.Signal // by process group
	groups    map[int]bool           // that we made
	spawned   chan spawned
	ordered   int
	starting  int // nothing is reaped meanwhile, since their pids are not known yet
	lastEnv   []string
	will      []string
	litter    string
	finishing bool
	swept     bool
	killing   bool
	sweepBy   time.Time
}

// Keep is the main function of a keeper, whose stdin is its socket. It returns the exit status.
func Keep() int {
	socket, err := wire.Adopt(os.Stdin)
	if err == nil {
		_, err = syscall.Open(os.DevNull, syscall.O_RDONLY|syscall.O_CLOEXEC, 0) // keeps descriptor 0 taken
	}
	if err == nil {
		err = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "muster: keeper:", err)
		return job.ExitInternal
	}
	Rename(KeeperName)

	f := &family{
		conn: wire.NewConn(socket), children: map[int]*child{}, told: map[int]syscall.Signal{}, groups: map[int]bool{},
		spawned: make(chan spawned, spawners),
	}
	orders := make(chan wire.Frame)
	go func() {
		defer close(orders)
		wire.Serve(f.conn, func(order wire.Frame) { orders <- order })
	}()
	if signal.Ignored(syscall.SIGINT) { // as after a script's &; no child may inherit that, since muster passes it on
		signal.Notify(make(chan os.Signal, 1), syscall.SIGINT)
	}
	exits := make(chan os.Signal, 1)
	go func() { // each Notify is a round trip to another thread, which the first rank need not wait for
		signal.Notify(exits, syscall.SIGCHLD)
		exits <- syscall.SIGCHLD
		// Engines signal every process of a step. These are caught, not ignored, which children would inherit.
		signal.Notify(make(chan os.Signal, 1), Forwarded()...)
	}()

	for again := (<-chan time.Time)(nil); ; {
		select {
		case order, open := <-orders:
			if open {
				f.obey(order)
				break
			}
			orders, f.finishing, f.killing = nil, true, true
			for _, path := range f.will {
				os.RemoveAll(path)
			}
			f.will = nil
			f.signal(signalOrder{Signal: syscall.SIGKILL})
		case outcome := <-f.spawned:
			f.started(outcome)
		case <-exits:
		case <-again:
		}
		if f.starting > 0 {
			continue
		}
		remain := f.reap()
		if remain && (f.killing || f.finishing && !f.saving()) {
			remain = f.sweep()
		}
		if f.finishing && !remain && !f.swept {
			litter, _ := filepath.Glob(f.litter)
			for _, path := range litter {
				os.Remove(path)
			}
			f.swept = true
			f.conn.Send(wire.Frame{Message: swept{}})
		}
		if f.swept && f.will == nil {
			f.conn.Close()
			<-f.conn.Done()
			return 0
		}
		if again = nil; remain && (f.finishing || f.killing) {
			again = time.After(10 * time.Millisecond)
		}
	}
}

func (f *family) obey(order wire.Frame) {
	switch o := order.Message.(type) {
	case spawnOrder:
		f.lastEnv = slices.Concat(f.lastEnv[:o.SameEnv], o.Command.Env)
		o.Command.Env = slices.Clip(f.lastEnv)
		if f.ordered++; f.ordered == manyChildren {
			runtime.GOMAXPROCS(spawners + 1)
		}
		if f.starting == spawners {
			f.started(<-f.spawned)
		}
		f.starting++
		go func() {
			outcome := spawned{Started{ID: o.ID}, o.Group != 0}
			outcome.PID, outcome.Failure = spawn(o.Process, order.Body.Files())
			order.Body.Release()
			f.spawned <- outcome
		}()
	case signalOrder:
		f.signal(o)
	case finishOrder:
		f.finishing = true
	case willOrder:
		f.will = o.Paths
	case litterOrder:
		f.litter = o.Pattern
	}
}

func (f *family) started(outcome spawned) {
	if f.starting--; outcome.Failure == nil {
		f.children[outcome.PID] = &child{id: outcome.ID, sharesGroup: outcome.sharesGroup}
		f.groups[outcome.PID] = !outcome.sharesGroup
	}
	f.conn.Send(wire.Frame{Message: outcome.Started})
}

func (f *family) signal(order signalOrder) {
	for f.starting > 0 {
		f.started(<-f.spawned)
	}
	f.reap() // one that has ended already did so by itself
	s := order.Signal
	notice := s == syscall.SIGUSR1 || s == syscall.SIGUSR2
	ending := !notice && s != syscall.SIGSTOP && s != syscall.SIGCONT
	f.killing = f.killing || s == syscall.SIGKILL && order.IDs == nil
	for pid, c := range f.children {
		if order.IDs != nil && !slices.Contains(order.IDs, c.id) {
			continue
		}
		targets := []int{-pid}
		if notice {
			targets = []int{pid}
		} else if c.sharesGroup {
			targets = childrenOf(processTable()).below(os.Getpid())
		}
		for _, target := range targets {
			if syscall.Kill(target, s) == syscall.ESRCH && target < 0 { // it has moved to another group
				syscall.Kill(pid, s)
			}
			if ending {
				syscall.Kill(target, syscall.SIGCONT)
			}
		}
		if ending {
			c.told, f.told[pid] = append(c.told, s), s
		}
	}
}

// reap collects the children that have changed state, and reports whether any remain.
func (f *family) reap() bool {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG|syscall.WUNTRACED|syscall.WCONTINUED|syscall.WALL, nil)
		if pid <= 0 {
			return err != syscall.ECHILD
		}
		if status.Exited() || status.Signaled() {
			syscall.Unlink(openMPMark(pid))
		}
		c := f.children[pid]
		switch {
		case c == nil: // an orphan that fell to us
		case status.Stopped():
			f.conn.Send(wire.Frame{Message: Paused{c.id, status.StopSignal()}})
		case status.Continued():
			f.conn.Send(wire.Frame{Message: Paused{ID: c.id}})
		case status.Signaled():
			delete(f.children, pid)
			f.conn.Send(wire.Frame{Message: Ended{ID: c.id, Signal: status.Signal(), Requested: slices.Contains(c.told, status.Signal())}})
		default:
			delete(f.children, pid)
			f.conn.Send(wire.Frame{Message: Ended{ID: c.id, Code: status.ExitStatus(), Requested: c.told != nil}})
		}
	}
}

// openMPMark is the file that the OpenMP runtimes of LLVM and Intel keep for a process, and remove only if it exits
// in good order. Many builds of torch load one of them.
func openMPMark(pid int) string {
	return fmt.Sprintf("/dev/shm/__KMP_REGISTERED_LIB_%d_%d", pid, os.Getuid())
}

// saving reports whether some member of a signalled group is still at work in its handler.
func (f *family) saving() bool {
	if len(f.told) == 0 {
		return false
	}
	return slices.ContainsFunc(processTable(), func(p procStat) bool {
		s, told := f.told[p.Group]
		return told && p.State != 'Z' && p.caught&(1<<(s-1)) != 0
	})
}

// sweep kills the children, whose own children then fall to us, and reports whether to try again.
func (f *family) sweep() bool {
	if f.sweepBy.IsZero() {
		f.sweepBy = time.Now().Add(sweepTime)
	}
	killed, denied := killChildren(func(int) bool { return true }, f.groups)
	return (len(killed) > 0 || !denied) && time.Now().Before(f.sweepBy)
}
