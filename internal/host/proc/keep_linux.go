package proc

import (
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// killTimeout bounds the wait for processes that SIGKILL does not end.
const killTimeout = time.Minute

type child struct {
	id          int
	sharesGroup bool
	endSignals  []syscall.Signal // that it was sent to end it
}

// processTree is a keeper's own state. One goroutine owns it, so no child is reaped between a look and a signal,
// and a signal never goes to a reused pid.
type processTree struct {
	conn      *wire.Conn
	children  map[int]*child         // by pid
	signalled map[int]syscall.Signal // by process group: the last signal that was to end it
	ownGroups map[int]bool

	queued    []wire.Frame     // spawns that wait for their program to be read, and signals for them
	readable  map[program]bool // false while it is being read
	preloaded chan program
	spawned   chan spawned
	spawns    int
	forking   int // nothing is reaped meanwhile, since their pids are not known yet
	lastEnv   []string
	servers   []*forkServer
	forked    chan *fork

	cleanupList []string
	leftovers   map[Leftovers]bool
	finishing   bool
	sweeping    bool // from a Sweep to the next Spawn
	killing     bool
	killBy      time.Time
	done        bool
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

	t := &processTree{
		conn: wire.NewConn(socket), children: map[int]*child{}, signalled: map[int]syscall.Signal{}, ownGroups: map[int]bool{},
		readable: map[program]bool{}, preloaded: make(chan program), spawned: make(chan spawned, spawners),
		forked: make(chan *fork), leftovers: map[Leftovers]bool{},
	}
	orders := make(chan wire.Frame)
	go func() {
		defer close(orders)
		wire.Serve(t.conn, func(order wire.Frame) { orders <- order })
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

	for retry := (<-chan time.Time)(nil); ; {
		select {
		case order, open := <-orders:
			if open {
				t.take(order)
				break
			}
			orders = nil
			t.take(wire.Frame{Message: finishOrder{}})
			t.take(wire.Frame{Message: signalOrder{Signal: syscall.SIGKILL}}) // first, as the files may be on a hung mount
			for _, path := range t.cleanupList {
				os.RemoveAll(path)
			}
			t.cleanupList = nil
		case p := <-t.preloaded:
			t.readable[p] = true
		case outcome := <-t.spawned:
			t.started(outcome)
		case f := <-t.forked:
			f.answered = true
		case <-exits:
		case <-retry:
		}
		t.runQueued()
		if t.forking > 0 {
			continue
		}
		remain := t.reap()
		if remain && (t.killing || t.finishing && !t.handlerRuns()) {
			remain = t.killRest()
		}
		if t.finishing && !remain && !t.done {
			for l := range t.leftovers {
				l.remove()
			}
			t.finished()
		}
		if t.done && t.cleanupList == nil {
			t.conn.Close()
			<-t.conn.Done()
			return 0
		}
		retry = nil
		if remain && (t.finishing || t.killing) {
			retry = time.After(10 * time.Millisecond)
		}
	}
}

func (t *processTree) finished() {
	if !t.sweeping {
		t.done = true
		t.report(allGone{})
		return
	}
	t.finishing = false
	clear(t.leftovers)
	clear(t.signalled)
	clear(t.ownGroups)
	for _, s := range t.servers {
		s.used = false
	}
	t.report(Swept{})
}

func (t *processTree) report(message any) { t.conn.Send(wire.Frame{Message: message}) }

func (t *processTree) take(order wire.Frame) {
	switch o := order.Message.(type) {
	case spawnOrder:
		if t.sweeping { // only now, since a SIGKILL for the last processes may have crossed the report
			t.sweeping, t.killing, t.killBy = false, false, time.Time{}
		}
		env := make([]string, o.EnvSize)
		copy(env, t.lastEnv)
		for i, at := range o.EnvAt {
			env[at] = o.Command.Env[i]
		}
		o.Command.Env, t.lastEnv = env, env
		t.queued = append(t.queued, wire.Frame{Message: o, Body: order.Body})
	case signalOrder:
		t.signal(o)
		t.signalQueued(o)
	case finishOrder:
		t.finishing, t.sweeping = true, o.KeepServers
		t.endServers(func(s *forkServer) bool { return !o.KeepServers || !s.used })
		t.signalQueued(signalOrder{Signal: syscall.SIGKILL})
	case cleanupOrder:
		t.cleanupList = o.Paths
	case serverOrder:
		t.serverFor(Process{ForkServer: &o.Command})
	case orphansOrder:
		t.killOrphans(o)
	case leftoversOrder:
		t.leftovers[o.Leftovers] = true
	}
}

func (t *processTree) awaitForks() {
	for t.forking > 0 {
		t.started(<-t.spawned)
	}
}

func (t *processTree) signal(order signalOrder) {
	t.awaitForks()
	t.reap() // one that has ended already did so by itself
	s := order.Signal
	t.killing = t.killing || s == syscall.SIGKILL && order.IDs == nil
	for pid, c := range t.children {
		if !order.names(c.id) {
			continue
		}
		targets := []int{-pid}
		if s == syscall.SIGUSR1 || s == syscall.SIGUSR2 {
			targets = []int{pid}
		} else if c.sharesGroup {
			targets = childrenOf(processTable()).below(os.Getpid())
		}
		for _, target := range targets {
			err := syscall.Kill(target, s)
			if err == syscall.ESRCH && target < 0 { // it has moved to another group
				syscall.Kill(pid, s)
			}
			if order.ends() {
				syscall.Kill(target, syscall.SIGCONT)
			}
		}
		if order.ends() {
			c.endSignals, t.signalled[pid] = append(c.endSignals, s), s
		}
	}
}

func (o signalOrder) names(id int) bool { return o.IDs == nil || slices.Contains(o.IDs, id) }

func (o signalOrder) ends() bool {
	return !slices.Contains([]syscall.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGSTOP, syscall.SIGCONT}, o.Signal)
}

// reap collects the children that have changed state, and reports whether any remain.
func (t *processTree) reap() bool {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG|syscall.WUNTRACED|syscall.WCONTINUED|syscall.WALL, nil)
		if pid <= 0 {
			return err != syscall.ECHILD
		}
		if status.Exited() || status.Signaled() {
			syscall.Unlink(openMPFile(pid))
		}
		c := t.children[pid]
		switch {
		case c == nil && status.Stopped() && t.isServer(pid): // it would hold up the next fork for ever
			syscall.Kill(pid, syscall.SIGCONT)
		case c == nil: // an adopted orphan
		case status.Stopped():
			t.report(Paused{c.id, status.StopSignal()})
		case status.Continued():
			t.report(Paused{ID: c.id})
		case status.Signaled():
			delete(t.children, pid)
			t.report(Ended{ID: c.id, Signal: status.Signal(), Requested: slices.Contains(c.endSignals, status.Signal())})
		default:
			delete(t.children, pid)
			t.report(Ended{ID: c.id, Code: status.ExitStatus(), Requested: c.endSignals != nil})
		}
	}
}

// openMPFile is the file that the OpenMP runtimes of LLVM and Intel keep for a process, and remove only if it exits
// in good order. Many builds of torch load one of them.
func openMPFile(pid int) string {
	return fmt.Sprintf("/dev/shm/__KMP_REGISTERED_LIB_%d_%d", pid, os.Getuid())
}

// handlerRuns reports whether some member of a signalled group is still at work in its handler.
func (t *processTree) handlerRuns() bool {
	if len(t.signalled) == 0 {
		return false
	}
	return slices.ContainsFunc(processTable(), func(p procStat) bool {
		s, signalled := t.signalled[p.Group]
		return signalled && p.State != 'Z' && p.caught&(1<<(s-1)) != 0
	})
}

// killRest kills the children, whose own children we then adopt, and reports whether to try again.
func (t *processTree) killRest() bool {
	if t.killBy.IsZero() {
		t.killBy = time.Now().Add(killTimeout)
	}
	killed, denied := killChildren(func(pid int) bool { return !t.isServer(pid) }, t.ownGroups)
	hasServer := slices.ContainsFunc(t.servers, (*forkServer).runs)
	return (len(killed) > 0 || !denied && !hasServer) && time.Now().Before(t.killBy)
}
