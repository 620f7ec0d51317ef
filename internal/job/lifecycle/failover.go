package lifecycle

import (
	"fmt"
	"log/slog"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/muster/muster/internal/job"
)

// When the leader is lost, its agents stop their ranks and follow the lowest of them, whose new machine begins with
// Succeed. Two rules keep two leaders from running ranks at once. A successor needs more than half of the agents, who
// must have heard of the same losses before their own; a leader stops when it has lost that many so close together.
// And the successor waits until the others must have stopped their ranks, unless every one of them has said so by joining.

// quorum is what a leader knows of the numbers by which its agents would count a majority.
type quorum struct {
	sizes  []sizeAt // rising, since an agent that is cut off hears of no smaller one
	losses []time.Time
}

type sizeAt struct {
	since time.Time
	size  int
}

func (q *quorum) size() int {
	if len(q.sizes) == 0 {
		return 0
	}
	return q.sizes[len(q.sizes)-1].size
}

func (q *quorum) grow(now time.Time, size int) { q.sizes = append(q.sizes, sizeAt{now, size}) }

// lose notes a loss. It reports whether that and the others within the window are a majority of a size they may know.
func (q *quorum) lose(now time.Time, window time.Duration) bool {
	q.losses = append(q.losses, now)
	since := now.Add(-window)
	recent := len(q.losses) - sort.Search(len(q.losses), func(i int) bool { return !q.losses[i].Before(since) })
	known := max(0, sort.Search(len(q.sizes), func(i int) bool { return q.sizes[i].since.After(since) })-1)
	return 2*recent > q.sizes[known].size
}

// lossWindow is how long before its loss an agent may have heard from the leader for the last time.
func (m *Machine) lossWindow(e job.Lost) time.Duration {
	if e.Silent {
		return m.spec.NodeTimeout * 3 / 2
	}
	return min(time.Second, m.spec.NodeTimeout)
}

// Succession is what the agents need in order to go on without this leader. It is zero if they must not.
func (m *Machine) Succession() job.Succession {
	cannot := func(r *role) bool { return r.view.Attempt < 0 || !r.hasBudget() && r.phase != idle }
	if !m.spec.FailsOver() || m.stage != begun || m.ending() || slices.ContainsFunc(m.gangs, cannot) {
		return job.Succession{}
	}
	next := job.Succession{Term: m.term + 1, Size: m.quorum.size(), Losses: len(m.quorum.losses), Gangs: map[string]job.Standing{}}
	for _, r := range m.gangs {
		next.Gangs[r.Name] = job.Standing{Attempt: max(r.view.Attempt, r.target), Free: r.free, Finished: r.finished}
	}
	return next
}

// predecessor is the leader that was lost, until its successor's job has begun.
type predecessor struct {
	job.Succession
	cause      job.Verdict
	exited     bool      // its connection was closed, so its keeper kills its ranks
	killedBy   time.Time // when the keeper must have done that; zero from then on
	stoppedBy  time.Time // when everybody's must be gone; zero from then on
	majorityBy time.Time
}

// keeperTime is what a keeper gets to notice its agent's death, and kill the ranks. The connections close sooner.
const keeperTime = time.Second

// Succeed returns the machine of an agent that takes over from a lost leader.
func Succeed(spec job.Spec, log *slog.Logger, now time.Time, from job.Succession, cause job.Verdict, exited bool) *Machine {
	m := New(spec, log, now)
	m.term, m.predecessor = from.Term, &predecessor{
		Succession: from, cause: cause, exited: exited,
		killedBy: now.Add(keeperTime), stoppedBy: now.Add(spec.StopTime()), majorityBy: now.Add(2 * spec.StopTime()),
	}
	m.joinBy = m.predecessor.majorityBy.Add(spec.ReplaceTimeout)
	for _, r := range m.gangs {
		standing := from.Gangs[r.Name]
		r.view.Attempt, r.target, r.recorded, r.free = standing.Attempt, standing.Attempt, standing.Attempt, standing.Free
		r.finished, r.wanted = standing.Finished, !standing.Finished
	}
	return m
}

func (m *Machine) survivors() (count int) {
	for _, n := range m.nodes {
		if n.Survivor {
			count++
		}
	}
	return count
}

// advanceSuccession begins the job again once that is safe, and enough nodes are there.
func (m *Machine) advanceSuccession() {
	p, survivors := m.predecessor, m.survivors()
	majority, everybody := 2*survivors > p.Size, survivors == p.Size-1
	hopeless := everybody && len(m.nodes) < m.enoughNodes() && m.spec.ReplaceTimeout == 0
	switch {
	case !majority && (p.majorityBy.IsZero() || everybody):
		m.giveUpSuccession(fmt.Sprintf("only %d of the job's %d nodes are in touch, which is no majority", survivors, p.Size))
	case hopeless || m.joinBy.IsZero():
		m.giveUpSuccession(fmt.Sprintf("%d nodes are left, and the job needs %d", len(m.nodes), m.enoughNodes()))
	case majority && len(m.nodes) >= m.enoughNodes() && (p.stoppedBy.IsZero() || everybody && p.exited && p.killedBy.IsZero()):
		m.predecessor = nil
		m.becomeBegun()
		var restarts []string
		for _, r := range m.gangs {
			if r.finished {
				m.do(job.Finished{Role: r.Name})
			} else {
				restarts = append(restarts, job.About(r.Name, fmt.Sprintf("restarting (%d of %d)", r.spent()+1, r.MaxRestarts)))
			}
		}
		m.do(job.Notice{Lines: append(slices.Clip(p.cause.Lines), m.nodes[0].Host+" leads now, as node 0; "+strings.Join(restarts, "; "))})
	}
}

func (m *Machine) giveUpSuccession(why string) {
	v := m.predecessor.cause
	v.Lines = append(slices.Clip(v.Lines), why)
	m.decide(v)
	m.becomeEnded()
}
