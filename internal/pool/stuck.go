package pool

import (
	"fmt"
	"slices"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// This file deals with tasks that are abandoned: they failed on one rank, or were interrupted. Their other ranks
// get the fail grace to come out. One that does not is stuck, and calls that need it fail until it does.

// inside lists the ranks that have yet to finish a task.
func (m *Machine) inside(t *task) job.RankSet {
	return slices.DeleteFunc(slices.Clone(t.Ranks), func(rank int) bool {
		return t.assigned && !t.overlaps[rank] && !slices.Contains(m.workers[rank].assigned, t)
	})
}

func (m *Machine) abandon(t *task, over proto.TaskOver, fate string) {
	if t.abandonedAt.IsZero() {
		t.abandonedAt, t.fate = m.now, fate
		m.failed++
		m.trace(t, "abandoned")
		m.after(m.FailGrace, func() { m.failStuck(); m.cancelOverlapping(t) })
	}
	t.interrupted = t.interrupted || over.Interrupt
	over.Task, over.Why = t.number, fmt.Sprintf("task %s %s", t.Name, fate)
	if ranks := m.inside(t); len(ranks) > 0 {
		m.do(Abort{ranks, over})
	}
}

// timeOut ends a task that its driver no longer waits for.
func (m *Machine) timeOut(t *task, fate string) {
	busy := m.inside(t)
	why := proto.Error{Kind: proto.KindTimeout, Ranks: busy, Message: fmt.Sprintf("task %s %s, before it began", t.Name, fate)}
	if t.assigned {
		why.Message = fmt.Sprintf("task %s %s; %s had not finished it", t.Name, fate, busy.Named())
	}
	if streams := m.streamsAhead(t); streams != nil {
		why.Message += "; it waited behind the stream " + streams[0].Name
	}
	m.interrupt(t, fate, why)
	m.dispatchAll()
}

func (m *Machine) interrupt(t *task, fate string, why proto.Error) {
	if t.assigned {
		m.abandon(t, proto.TaskOver{Interrupt: true}, fate)
		m.failBarrier(t, 0, fmt.Sprintf("task %s %s", t.Name, fate))
	} else {
		m.unqueue(t)
	}
	m.closeCall(t, &why)
}

func (m *Machine) stuck(rank int) bool {
	t := m.current(rank)
	return t != nil && !t.abandonedAt.IsZero() && min(m.now.Sub(t.abandonedAt), m.now.Sub(m.workers[rank].since)) >= m.FailGrace
}

func (m *Machine) stuckError(t *task) proto.Error {
	stuck := slices.DeleteFunc(m.inside(t), func(rank int) bool { return m.current(rank) != t })
	return proto.Error{Kind: proto.KindTimeout, Ranks: stuck, Message: fmt.Sprintf(
		"%s %s stuck in task %s, which %s %s ago; restarting the pool gives fresh workers",
		stuck.Named(), stuck.Agree("is", "are"), t.Name, t.fate, job.Span(m.now.Sub(t.abandonedAt)))}
}

// failStuck ends the calls that wait for stuck ranks.
func (m *Machine) failStuck() {
	reasons := map[*task]proto.Error{}
	for rank := range m.workers {
		if !m.stuck(rank) {
			continue
		}
		t := m.current(rank)
		why, known := reasons[t]
		if !known {
			why = m.stuckError(t)
			reasons[t] = why
		}
		m.closeCall(t, &why)
		for _, later := range slices.Concat(m.workers[rank].assigned[1:], m.workers[rank].queued) {
			if !later.answered {
				m.interrupt(later, "was dropped, as other ranks are stuck", why)
			}
		}
	}
	m.dispatchAll()
}
