// Package proc starts, signals and reaps processes, and leaves none behind.
//
// Every process is started by a keeper: a second copy of this program that adopts all orphans below it, so that no
// descendant can escape, with setsid or otherwise. Each of the two cleans up if the other is killed. A keeper whose
// socket closes kills its descendants; the program that started a keeper adopts its orphans, and kills them. That
// needs no root, cgroup or namespace.
package proc

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// KeeperName is the argv[0] that makes a copy of this program a keeper: its main must then call Keep.
const KeeperName = "muster-keeper"

// Process is what to start.
type Process struct {
	ID      int // the caller's name for it
	Command job.Command
	CPUs    []int `json:",omitempty"`
	// Group is a process group to join; 0 makes a new one.
	Group int `json:",omitempty"`
	// Detached gives it a session of its own, where job control does not stop it for reading a terminal.
	Detached bool `json:",omitempty"`
	// ExtraFile names the variable that gets the number of a fourth descriptor. That number is one which is free,
	// so that descriptors which the user passed down stay where they are.
	ExtraFile string `json:",omitempty"`
	// ForkServer is a program that can fork this process, which is then not started by exec unless that fails. The
	// keeper runs one for all the processes that name the same.
	ForkServer *job.Command `json:",omitempty"`
}

// What a keeper reports.
type (
	// Started: the process runs, or could not be started and will not be heard of again.
	Started struct {
		ID, PID int
		Failure *job.Failed `json:",omitempty"`
	}
	// Ended: the process is reaped. Requested means that Signal ended it, which may happen before any Started.
	Ended struct {
		ID, Code  int
		Signal    syscall.Signal
		Requested bool
	}
	// Paused: a signal has stopped the process or, with Signal 0, it runs again.
	Paused struct {
		ID     int
		Signal syscall.Signal
	}
	// ForkNote is what a fork server has to tell the user. Cold means that it is why a process was started by exec.
	ForkNote struct {
		Text string
		Cold bool
	}
	// Swept: only fork servers are left, and the keeper is as good as new.
	Swept struct{}
	// Done is the last report: all the keeper's descendants are gone. Err says if it was not asked to end them.
	Done    struct{ Err error }
	allGone struct{} // Done, on the wire
)

// What a keeper is asked.
type (
	// spawnOrder has only the variables that differ from those of the order before it. Encoding a whole environment
	// for each rank would take as long as starting it.
	spawnOrder struct {
		Process
		EnvSize int
		EnvAt   []int // where each of those variables goes
		fork    *fork // in the keeper
	}
	signalOrder struct {
		IDs    []int // nil for all
		Signal syscall.Signal
	}
	serverOrder  struct{ Command job.Command }
	orphansOrder struct {
		Group    int
		Variable string
	}
	finishOrder    struct{ KeepServers bool }
	cleanupOrder   struct{ Paths []string }
	leftoversOrder struct{ Leftovers }
)

func init() {
	wire.Register(spawnOrder{}, Started{}, Ended{}, Paused{}, allGone{}, signalOrder{}, finishOrder{}, orphansOrder{}, serverOrder{}, cleanupOrder{}, leftoversOrder{},
		ForkNote{}, Swept{})
}

// Keeper holds a tree of processes. No method but Follow waits for the keeper, which may be stopped or slow.
type Keeper struct {
	conn *wire.Conn
	pid  int

	mu        sync.Mutex
	lastEnv   []string
	leftovers map[Leftovers]bool // in case the keeper is killed
}

// NewKeeper starts a keeper, and does not wait for it to be up.
func NewKeeper() (*Keeper, error) {
	ours, theirs, err := wire.SocketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	pid, err := startKeeper(theirs)
	if err != nil {
		ours.Close()
		return nil, fmt.Errorf("starting the process that guards the ranks: %w", err)
	}
	return &Keeper{conn: wire.NewConn(ours), pid: pid, leftovers: map[Leftovers]bool{}}, nil
}

// PID is the keeper's own.
func (k *Keeper) PID() int { return k.pid }

// Follow passes the keeper's reports to report, up to Done, and returns when the keeper has exited.
func (k *Keeper) Follow(report func(any)) {
	defer keepAwake(k.pid)()
	done := false
	wire.Serve(k.conn, func(f wire.Frame) {
		_, done = f.Message.(allGone)
		if done {
			f.Message = Done{}
		}
		if _, swept := f.Message.(Swept); swept || done {
			k.takeLeftovers()
		}
		report(f.Message)
	})
	status := awaitKeeper(k.pid)
	for l := range k.takeLeftovers() {
		l.remove()
	}
	switch {
	case done:
	case status.Signaled():
		report(Done{fmt.Errorf("muster's process %d, which guards the ranks, was killed by %s", k.pid, job.SignalName(status.Signal()))})
	default:
		report(Done{errors.New("muster's process that guards the ranks has failed")})
	}
}

// Spawn starts a process with these files as its stdin, stdout, stderr and, if it has one, ExtraFile. It takes
// them over.
func (k *Keeper) Spawn(p Process, files ...*os.File) {
	k.mu.Lock()
	defer k.mu.Unlock()
	order := spawnOrder{Process: p, EnvSize: len(p.Command.Env)}
	order.Command.Env = nil
	for i, variable := range p.Command.Env {
		if i >= len(k.lastEnv) || variable != k.lastEnv[i] {
			order.Command.Env, order.EnvAt = append(order.Command.Env, variable), append(order.EnvAt, i)
		}
	}
	k.lastEnv = p.Command.Env
	body := wire.Files(files...)
	k.conn.Send(wire.Frame{Message: order, Body: body})
	body.Release()
}

// Signal sends a signal to the processes with these IDs, or to all. SIGUSR1 and SIGUSR2 go to the process itself,
// since its helpers would die of them; the others go to its group. SIGKILL to all takes every descendant.
func (k *Keeper) Signal(signal syscall.Signal, ids ...int) {
	k.conn.Send(wire.Frame{Message: signalOrder{ids, signal}})
}

// SetCleanupList names the files to remove if this program is killed, and holds from the moment that it returns. It
// must be the keeper's first order, for which there is always room in the socket. The keeper then stays, even after
// Done, until ClearCleanupList.
func (k *Keeper) SetCleanupList(paths []string) {
	k.conn.Send(wire.Frame{Message: cleanupOrder{paths}})
	k.conn.Flush()
}

// ClearCleanupList lets the keeper exit when it is done, and leave the files.
func (k *Keeper) ClearCleanupList() { k.conn.Send(wire.Frame{Message: cleanupOrder{}}) }

// Leftovers are what processes may leave: the files that match a glob Pattern, or a Folder with all that is in it.
type Leftovers struct{ Pattern, Folder string }

func (l Leftovers) remove() {
	files, _ := filepath.Glob(l.Pattern)
	for _, file := range files {
		os.Remove(file)
	}
	os.RemoveAll(l.Folder)
}

// RemoveLeftovers has them removed after the last process has ended.
func (k *Keeper) RemoveLeftovers(l Leftovers) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.leftovers[l] {
		k.leftovers[l] = true
		k.conn.Send(wire.Frame{Message: leftoversOrder{l}})
	}
}

// takeLeftovers returns those that have been named since it was last called.
func (k *Keeper) takeLeftovers() map[Leftovers]bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	taken := k.leftovers
	k.leftovers = map[Leftovers]bool{}
	return taken
}

// KillOrphans kills what a process that has ended left behind: all that is in its group, or has the variable, given as
// KEY=VALUE, with their descendants.
func (k *Keeper) KillOrphans(pid int, variable string) {
	k.conn.Send(wire.Frame{Message: orphansOrder{pid, variable}})
}

// Finish has the keeper kill what is left, and exit. A process that was signalled as part of a group, and handles
// that signal, is first left to end by itself: it may be saving its work under a shell that has already died.
func (k *Keeper) Finish() { k.conn.Send(wire.Frame{Message: finishOrder{}}) }

// StartForkServer starts one ahead of the first process that names it.
func (k *Keeper) StartForkServer(command job.Command) {
	k.conn.Send(wire.Frame{Message: serverOrder{command}})
}

// Sweep is like Finish, but the keeper stays, and so do the fork servers that were used since the last Sweep.
func (k *Keeper) Sweep() { k.conn.Send(wire.Frame{Message: finishOrder{KeepServers: true}}) }

// Dup returns a copy of f to give to Spawn.
func Dup(f *os.File) (*os.File, error) {
	raw, err := f.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	if controlErr := raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 3) }); controlErr != nil || err != nil {
		return nil, errors.Join(controlErr, err)
	}
	return os.NewFile(uintptr(copied), f.Name()), nil
}
