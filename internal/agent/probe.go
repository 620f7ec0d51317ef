package agent

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/framework/hook"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	// Rates are taken over a window between these lengths: since the last probe, or else over a pause.
	shortestWindow, longestWindow = 250 * time.Millisecond, 15 * time.Second
	// A rank runs if it keeps this much of a CPU busy, and transfers if it moves this many bytes in a second. Timers
	// and watchdog threads stay well below both.
	busyCPU, busyIO = 0.1, 256 << 10
)

// pollingLibraries wait for their peers by spinning. Open MPI polls its sockets in libevent, and libcuda is where a host waits for a NCCL kernel.
var pollingLibraries = []string{
	"libmpi", "libopen-pal", "libevent_core", "mca_", "libucp", "libuct", "libucs", "libfabric", "libpsm", "libmlx", "libibverbs",
	"libnccl", "librccl", "libhccl", "libcuda.",
}

// meter remembers the last measurement of a gang. Probes take turns at it, off the loop.
type meter struct {
	sync.Mutex
	at     time.Time
	usages []proc.Usage
}

// subject is what a probe needs to know of a rank, copied on the loop.
type subject struct {
	status.Rank
	root    int // what is measured while the rank has no process
	usage   proc.Usage
	member  *member
	clients []*localClient
	watcher *hook.Watcher
	dump    string // its stacks, if the watcher has given them
}

func (a *Agent) probe(call uint64, m proto.Probe) {
	a.proxy.Flush()
	answer, g := proto.Probed{Suspended: a.suspended || a.Console.Busy()}, a.groups[m.Role]
	if g == nil || m.Depth == proto.Leader { // which only wants what the proxy has held back
		a.Leader.Send(wire.Frame{Message: answer, Call: call})
		return
	}
	subjects := make([]subject, len(g.members))
	for i, r := range g.members {
		s := &subjects[i]
		s.member, s.Rank = r, status.Rank{Rank: r.Rank, PID: r.PID}
		s.watcher = r.watcher
		s.Silent = status.Since(slices.MaxFunc([]time.Time{r.started, r.activity.Last()}, time.Time.Compare))
		if !r.ended.IsZero() {
			s.State, s.ExitCode = status.Exited, new(r.Status())
		} else if tail, began := r.crash(); !began.IsZero() && g.role.Kind != job.Workers {
			s.Crash = &status.Crash{Tail: tail, Ago: time.Since(began)}
		}
	}
	if g.awaitsParent() { // whose imports are the ranks' progress
		subjects[0].root = g.keeper.PID()
	}
	for _, c := range a.clients.all() {
		if r := a.memberOf(c); r != nil && r.group == g {
			s := &subjects[r.Rank-g.view.First]
			s.clients = append(s.clients, c)
		}
	}
	go func() {
		g.meter.Lock()
		defer g.meter.Unlock()
		answer.Transfers = g.meter.measure(subjects)
		if a.Spec.HangTimeout > 0 && m.Depth == proto.Spinning { // only the watchdog has a use for it
			answer.Transfers = answer.Transfers || gpusWork(subjects)
		}
		answer.SinceCollective = sinceCollective(subjects)
		if m.Collectives {
			answer.Records = a.askWatchers(subjects, m)
		}
		a.lookCloser(subjects, m, &answer)
		a.Leader.Send(wire.Frame{Message: answer, Call: call})
	}()
}

// measure fills in the subjects' figures, and reports whether any of them moves data.
func (m *meter) measure(subjects []subject) (transfers bool) {
	pids := make([]int, len(subjects))
	for i, s := range subjects {
		if s.State != status.Exited {
			pids[i] = cmp.Or(s.PID, s.root)
		}
	}
	if time.Since(m.at) > longestWindow {
		m.at, m.usages = time.Now(), proc.Measure(pids)
	}
	time.Sleep(time.Until(m.at.Add(shortestWindow)))
	before, window := m.usages, time.Since(m.at).Seconds()
	m.at, m.usages = time.Now(), proc.Measure(pids)

	for i, now := range m.usages {
		s := &subjects[i]
		now.Runnable = s.withoutWatcher(now.Runnable)
		s.usage = now
		if s.State == status.Exited {
			continue
		}
		s.CPU, s.CPUTime, s.Memory = max(0, (now.CPU-before[i].CPU).Seconds()/window), status.Seconds(now.CPU.Seconds()), now.Memory
		transfers = transfers || float64(now.IO-before[i].IO)/window >= busyIO
		starved := slices.ContainsFunc(now.Runnable, func(tid int) bool { return slices.Contains(before[i].Runnable, tid) })
		switch {
		case now.Stopped:
			s.State = status.Stopped
		case s.CPU >= busyCPU || starved:
			s.State = status.Running
		default:
			s.State = status.Sleeping
		}
	}
	return transfers
}

func (a *Agent) lookCloser(subjects []subject, m proto.Probe, answer *proto.Probed) {
	var looks errgroup.Group
	looks.SetLimit(8)
	for i := range subjects {
		s := &subjects[i]
		looks.Go(func() error {
			if m.Depth >= proto.Spinning && s.State == status.Running {
				s.SpinningIn = spinningIn(s.usage.Runnable)
			}
			if m.Depth >= proto.Stacks && s.usage.PIDs != nil {
				s.Stack = s.stack()
			}
			return nil
		})
	}
	looks.Wait()

	var ports map[string]int
	if m.Port != 0 {
		ports, answer.Connections = proc.Connections(m.Port), map[int]int{}
	}
	for i, s := range subjects {
		answer.Ranks = append(answer.Ranks, s.Rank)
		for _, pid := range s.usage.PIDs {
			answer.HasLibrary = answer.HasLibrary || i == 0 && m.Library != "" && proc.HasLoaded(pid, m.Library)
			if len(ports) == 0 {
				continue
			}
			for _, inode := range proc.Sockets(pid) {
				if port, found := ports[inode]; found {
					answer.Connections[port] = s.Rank.Rank
				}
			}
		}
	}
}

// spinningIn names a library if all the threads poll in one.
func spinningIn(threads []int) (library string) {
	for _, tid := range threads {
		library = proc.SpinningIn(tid, pollingLibraries)
		if library == "" {
			break
		}
	}
	return library
}
