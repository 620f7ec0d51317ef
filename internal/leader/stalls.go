package leader

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	checkInterval = time.Second
	longWait      = proto.LongWait
	// mostNotices bounds those that sayOnce gives.
	mostNotices = 100
)

// stallMonitor looks for waits that last. It tells the user of them, and ends those that can never end by themselves.
type stallMonitor struct {
	*gang
	said      map[string]bool
	starting  time.Time // since when the job has been waiting for agents or workers
	finding   *finding
	lingering map[job.Process]bool // ranks that have raised, and are being watched or have been reported
}

func (m *stallMonitor) sayOnce(line string) {
	if !m.said[line] && len(m.said) < mostNotices {
		m.said[line] = true
		m.say(line)
	}
}

func (l *Leader) checkStalls() {
	if l.verdict != nil {
		return
	}
	began, longest := time.Now(), proto.Progress{}
	for _, g := range l.gangs {
		m := &g.stalls
		if what, lasted := m.longestWait(); lasted.Duration() >= longWait && lasted > longest.For {
			longest = proto.Progress{What: what, For: lasted}
			if l.lifecycle.Begun() {
				longest.What = job.About(g.role.Name, what)
			}
		}
		m.failOrphanedKeyWaits()
		m.failPartialBarriers()
		m.hintAtUnusedStore()
	}
	l.failHopelessBridges()
	if longest.What != "" || l.showsWait {
		l.showsWait = longest.What != ""
		l.announce(longest)
	}
	// In a job so large that looking takes long, it is done less often.
	l.loop.After(max(checkInterval, 50*time.Since(began)), l.checkStalls)
}

func (m *stallMonitor) longestWait() (what string, lasted status.Seconds) {
	if awaited := m.awaited(); awaited != "" {
		if m.starting.IsZero() {
			m.starting = time.Now().Add(-checkInterval)
		}
		return awaited, status.Since(m.starting)
	}
	m.starting = time.Time{}
	if !m.running() || m.atBreakpoint() { // a notice would land in the middle of a prompt
		return "", 0
	}
	a, waits := m.attempt, m.waits()
	var ranks []status.Rank
	for _, rank := range slices.Sorted(maps.Keys(waits)) {
		if !waits[rank].AtExit || !m.lingering[a.view.Process(rank)] {
			ranks = append(ranks, status.Rank{Rank: rank, Wait: waits[rank]})
		}
	}
	hold, found := diagnose.LongestHold(ranks)
	if hooks := m.watching(); hooks.Blocked || hooks.Any && hold.Kind == status.InCollective && hold.Seconds.Duration() >= longWait {
		return m.explainWait(fmt.Sprint(a.view.Attempt, hold.Ranks, hold))
	}
	m.finding = nil
	if found {
		return fmt.Sprintf("%s %s", hold.Ranks.Named(), hold), hold.Seconds
	}
	if waits := a.frameworkWaits(); len(waits) > 0 {
		w := a.describe(waits[0])
		return fmt.Sprintf("%s; `muster status` shows who", w), w.Seconds
	}
	return "", 0
}

// failOrphanedKeyWaits steps in when a rank has left and all the others have long been asleep waiting for keys, which
// then nobody is there to set. A store does not know whose key it is asked for, so it cannot tell sooner.
func (m *stallMonitor) failOrphanedKeyWaits() {
	a := m.attempt
	if len(a.gone) == 0 || !m.running() || m.countKeyWaits() < a.view.Size-len(a.gone) {
		return
	}
	m.inspect(proto.Processes, nil, func(s snapshot) {
		if m.attempt != a || !diagnose.AllAwaitKeys(s.Ranks, longWait-2*checkInterval) {
			return
		}
		// One of ours gets an error, and may well have been a mere watcher. A framework's protocol has no errors.
		mayCome := a.gone[0].ExitCode == 0 && m.otherRoleIsActive() // nothing has failed, and that role may set the key
		m.eachKeyWait(func(w *wait, owner *gang, in proto.Space) {
			if owner == m.gang && (in != proto.UserSpace || !mayCome) {
				w.fail(a.gone[0])
			}
		})
		if len(a.frameworkWaits()) > 0 {
			m.step(job.Needed{Process: a.view.Process(a.gone[0].Rank)})
		}
	})
}

// failPartialBarriers fails a barrier that a task for some ranks has long been in, while another rank has no task.
func (m *stallMonitor) failPartialBarriers() {
	b := m.attempt.spaces[proto.UserSpace].barrier
	if m.pool == nil || len(b) == 0 {
		return
	}
	for _, rank := range b.missing(m.plan.Size) {
		if m.taskOf(rank).Number == 0 {
			why := proto.Refuse(fmt.Errorf("a barrier needs every rank, but the task does not run on rank %d", rank))
			b.fail(why, func(w *wait) bool { return w.task != 0 && time.Since(w.since) >= longWait })
			return
		}
	}
}

// hintAtUnusedStore looks, a few times, for ranks that have loaded a framework and sleep between attempts to reach its
// store somewhere else.
func (m *stallMonitor) hintAtUnusedStore() {
	const first, last = 10 * time.Second, 3 * time.Minute
	a, store := m.attempt, m.attempt.services.Store
	if store == nil || store.Requests() > 0 || m.pool != nil || m.finished || m.role.Kind == job.Spawned {
		return
	}
	if due := first << a.hintChecks; due > last || time.Since(a.began) < due {
		return
	}
	a.hintChecks++
	m.inspect(proto.Processes, m.agents[m.plan.ShareOf(0).Node.Index], func(s snapshot) {
		asleep := !slices.ContainsFunc(s.Ranks, func(r status.Rank) bool { return r.State != status.Sleeping || r.Wait != nil })
		if asleep && s.any(func(p proto.Probed) bool { return p.HasLibrary }) && store.Requests() == 0 {
			m.sayOnce("waiting: " + store.Hint)
		}
	})
}

// raised comes back to a rank that has begun a traceback, and speaks of it, once, if it is then stuck.
func (m *stallMonitor) raised(agent *conn, p job.Process) {
	if !m.lingering[p] {
		m.lingering[p] = true
		m.checkLingering(agent, p, diagnose.LingerTime)
	}
}

func (m *stallMonitor) checkLingering(agent *conn, p job.Process, delay time.Duration) {
	m.loop.After(delay, func() {
		if !m.running() || !m.attempt.view.Has(p) {
			delete(m.lingering, p)
			return
		}
		m.inspect(proto.Processes, agent, func(s snapshot) {
			line, again := diagnose.Lingering(s.Ranks, p.Rank)
			switch {
			case again > 0:
				m.checkLingering(agent, p, again)
			case line != "":
				m.notice("waiting: " + job.About(m.role.Name, line))
			default:
				delete(m.lingering, p)
			}
		})
	})
}
