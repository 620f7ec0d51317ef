package pool

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// A dead worker fails the calls that need it, and the others serve on. A repair first lets their tasks end, since it
// gives every worker new groups. It then has the job's machine replace the dead, and those that are stuck.

// releaseTime is how long the survivors of a task get to come out of it by themselves. Then they are interrupted, so
// that they are not taken for stuck, and replaced with their state.
const releaseTime = time.Second

func failureOf(cause job.Verdict) proto.Error {
	failure := proto.Ended(cause)
	failure.Message = strings.Join(cause.Lines, "\n")
	return failure
}

func (m *Machine) died(cause job.Verdict) {
	why, rank := failureOf(cause), cause.Culprit.Rank
	w := &m.workers[rank]
	tasks := slices.Concat(m.overlapping(rank), w.assigned, w.queued)
	w.assigned, w.evicted, w.death = nil, false, new(why)
	w.death.Message = fmt.Sprintf("the pool is broken until it is repaired, or until it is restarted: %s", why.Message)
	for _, t := range tasks {
		if !t.answered {
			t.driver.attempt = noAttempt
		}
		if t.assigned {
			t.unfinished--
			delete(t.overlaps, rank)
			m.releaseSurvivors(t, proto.Departed(*cause.Culprit))
		} else {
			m.unqueue(t)
		}
		m.closeCall(t, &why)
	}
	m.dispatchAll()
}

func (m *Machine) releaseSurvivors(t *task, why proto.Error) {
	fate := why.Message
	begun := slices.ContainsFunc(t.Ranks, func(rank int) bool { return m.current(rank) == t })
	m.abandon(t, proto.TaskOver{Rank: why.Rank, Died: true, Interrupt: !begun}, fate)
	t.barrierError = &why
	m.do(FailBarrier{t.number, why})
	m.after(min(releaseTime, m.FailGrace/2), func() { m.abandon(t, proto.TaskOver{Rank: why.Rank, Died: true, Interrupt: true}, fate) })
}

func (m *Machine) dead() job.RankSet {
	return job.RanksWhere(len(m.workers), func(rank int) bool { return m.workers[rank].death != nil })
}

// firstDeath is the error of a dead worker, or nil.
func (m *Machine) firstDeath() *proto.Error {
	if dead := m.dead(); dead != nil {
		return m.workers[dead[0]].death
	}
	return nil
}

// openToRepair reports whether the request must restart the whole pool instead.
func (m *Machine) openToRepair() (restart bool, err error) {
	switch {
	case m.state == broken && m.Obstacle() != "":
		return false, fmt.Errorf("the pool cannot be repaired, as %s; restart it", m.Obstacle())
	case m.state == serving && m.dead() != nil:
		m.become(pausing)
		for _, t := range m.tasks {
			if t.streams && !t.answered && len(t.overlaps) < t.unfinished {
				m.tellBlocking(t)
			}
		}
	}
	return m.state == broken, nil
}

// advanceRepair runs after each event while the pool is pausing.
func (m *Machine) advanceRepair() {
	if len(m.openers) == 0 { // whoever asked has given up
		m.become(serving)
		m.dispatchAll()
		return
	}
	var stuck job.RankSet
	busy := false
	for rank := range m.workers {
		w := &m.workers[rank]
		busy = busy || len(w.assigned) > 0 || w.evicted // which dies even if it has come out of its task since
		if m.stuck(rank) && !w.evicted {
			w.evicted, stuck = true, append(stuck, rank)
		}
	}
	if stuck != nil {
		m.do(Tell{job.Evict{Role: m.Role.Name, Ranks: stuck}})
	}
	if !busy {
		m.become(repairing)
		m.do(Tell{job.Repair{Role: m.Role.Name}})
	}
}

// started notes the workers of a view, which lack the state of those that they replace.
func (m *Machine) started(view job.View) {
	m.attempt, m.incarnations = view.Attempt, view.Incarnations
	for rank, incarnation := range view.Incarnations {
		if incarnation == view.Attempt {
			m.workers[rank].death = nil
		}
	}
}

// replacedSince lists those of the ranks whose workers are newer than an attempt.
func (m *Machine) replacedSince(attempt int, ranks job.RankSet) job.RankSet {
	if attempt >= m.attempt {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return m.incarnations[rank] <= attempt })
}
