package agent

import (
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/framework/hook"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// hooks is the agent's end of the hook in its Python ranks.
type hooks struct {
	listening sync.Once
	listener  atomic.Pointer[net.Listener]

	gangs map[string]*watchedGang
}

type watchedGang struct {
	blocked map[*hook.Watcher]bool // that have long been in one collective
	told    proto.Watching
}

func (a *Agent) hook() hook.Folder { return hook.In(a.scratch()) }

// hookEnv has the Python of a rank load the hook.
func (a *Agent) hookEnv(env []string) []string {
	if a.Spec.NoInspect {
		return hook.Without(env)
	}
	return a.hook().Env(env)
}

// writeHook runs off the loop. If it fails, the ranks run without the hook.
func (a *Agent) writeHook() {
	if a.Spec.NoInspect {
		return
	}
	err := a.hook().Write()
	a.hooks.listening.Do(func() {
		var listener net.Listener
		if listener, err = a.hook().Listen(); err == nil {
			a.hooks.listener.Store(&listener)
			go a.acceptWatchers(listener)
		}
	})
	if err != nil {
		a.Log.Debug("hook", "node", a.Node, "error", err)
	}
}

func (h *hooks) close() {
	if listener := h.listener.Load(); listener != nil {
		(*listener).Close()
	}
}

func (a *Agent) acceptWatchers(listener net.Listener) {
	for {
		conn, err := wire.NextConn(listener)
		if err != nil {
			return
		}
		go hook.Serve(conn, func(w *hook.Watcher) { a.loop.Post(func() { a.heard(w) }) })
	}
}

// heard tells the leader when the first rank is watched, and when long waits begin and end. So the leader asks nothing
// of a healthy job.
func (a *Agent) heard(w *hook.Watcher) {
	news, _, live := w.Latest()
	if m := a.groups[news.Role].member(news.Rank); m != nil && live {
		m.watcher = w
	}
	gang := a.hooks.gangs[news.Role]
	if gang == nil {
		gang = &watchedGang{blocked: map[*hook.Watcher]bool{}}
		a.hooks.gangs[news.Role] = gang
	}
	if live && news.Waiting >= proto.LongWait.Seconds() {
		gang.blocked[w] = true
	} else {
		delete(gang.blocked, w)
	}
	if now := (proto.Watching{Role: news.Role, Any: true, Blocked: len(gang.blocked) > 0}); now != gang.told {
		gang.told = now
		a.tell(now)
	}
}

// sinceCollective is how long ago a rank last finished one of a framework's collectives, or nil.
func sinceCollective(subjects []subject) (least *status.Seconds) {
	for _, s := range subjects {
		if s.watcher == nil {
			continue
		}
		if news, ago, _ := s.watcher.Latest(); news.Idle != nil {
			if since := status.Seconds(*news.Idle + ago.Seconds()); least == nil || since < *least {
				least = &since
			}
		}
	}
	return least
}

// withoutWatcher leaves out the hook's own thread, which wakes often and is no sign of work.
func (s subject) withoutWatcher(threads []int) []int {
	if s.watcher == nil {
		return threads
	}
	news, _, _ := s.watcher.Latest()
	return slices.DeleteFunc(threads, func(thread int) bool { return thread == news.Thread })
}

// askWatchers returns the records of the ranks' collectives, and fills in where each rank is.
func (a *Agent) askWatchers(subjects []subject, m proto.Probe) (records diagnose.Records) {
	sightings, positions := make([]diagnose.Sighting, len(subjects)), make([][]diagnose.Position, len(subjects))
	var asking sync.WaitGroup
	for i := range subjects {
		if s := &subjects[i]; s.watcher != nil {
			asking.Go(func() { sightings[i], positions[i] = s.askWatcher(m.AfterFailure) })
		} else if m.Depth >= proto.Spinning {
			s.Unseen = s.whyUnwatched(a.Spec)
		}
	}
	asking.Wait()
	for i, s := range subjects {
		if s.watcher != nil {
			records.Ranks = append(records.Ranks, sightings[i])
		}
	}
	records.Positions = diagnose.Merge(slices.Concat(positions...))
	return records
}

func (s *subject) askWatcher(afterFailure bool) (diagnose.Sighting, []diagnose.Position) {
	sighting := diagnose.Sighting{Rank: s.Rank.Rank}
	report, age, fresh := s.watcher.Ask(afterFailure)
	news, _, live := s.watcher.Latest()
	exiting := !live || report != nil && report.Final
	switch {
	case exiting:
	case fresh:
		s.dump = report.Stacks
	case s.State != status.Stopped:
		// Another thread holds the GIL. The signal goes to the watcher's thread, so it interrupts no call of the program's.
		s.dump = hook.Dump(news.PID, news.Thread)
	}
	s.At = status.PlaceOfMain(s.dump)
	sighting.Busy = !fresh && !exiting && news.Waiting < time.Second.Seconds()
	if report == nil {
		return sighting, nil
	}
	var positions []diagnose.Position
	positions, sighting.Waited = report.Positions(age, afterFailure)
	for i := range positions {
		positions[i].Ranks = job.RankSet{s.Rank.Rank}
		positions[i].Waits = positions[i].Waits && (afterFailure || !exiting)
	}
	s.Unseen, sighting.Known = report.Unseen, report.Unseen == ""
	if !exiting {
		sighting.Usage = report.Usage
	}
	return sighting, positions
}

// whyUnwatched speaks of a rank that runs gloo's or NCCL's threads, although no hook has told of a group.
func (s subject) whyUnwatched(spec job.Spec) string {
	if spec.NoInspect || !slices.ContainsFunc(s.usage.PIDs, func(pid int) bool { return proc.HasThread(pid, hook.CollectiveThreads...) }) {
		return ""
	}
	return "the hook is not in the process that calls them, or does not understand its torch"
}
