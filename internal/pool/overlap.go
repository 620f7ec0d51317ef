package pool

import (
	"slices"

	"github.com/muster/muster/internal/job"
)

// A task begins in the pool's order, and has its rank to itself. It may then tell that it overlaps: it goes on beside
// the rank's later tasks, and makes no more collective calls. To barriers, collectives and repairs, it has ended.

func (m *Machine) overlap(rank int, number uint64) {
	t := m.current(rank)
	if t == nil || t.number != number {
		return
	}
	if t.overlaps == nil {
		t.overlaps = map[int]bool{}
	}
	t.overlaps[rank], t.began = true, m.workers[rank].since
	m.trace(t, "overlaps")
	m.endTurn(rank)
	m.failBarrierOnce(t, rank)
	m.do(Overlapped{})
	if !t.abandonedAt.IsZero() && m.now.Sub(t.abandonedAt) >= m.FailGrace {
		m.cancelOverlapping(t)
	}
	m.dispatchAfter(t, rank)
}

// running returns the task of this number, if the rank is in it or overlaps it.
func (m *Machine) running(rank int, number uint64) *task {
	if t := m.tasks[number]; t != nil && (t.overlaps[rank] || m.current(rank) == t) {
		return t
	}
	return nil
}

// overlapping lists the tasks that overlap on a rank, in their order.
func (m *Machine) overlapping(rank int) (tasks []*task) {
	for _, t := range m.tasks {
		if t.overlaps[rank] {
			tasks = append(tasks, t)
		}
	}
	slices.SortFunc(tasks, func(a, b *task) int { return int(a.number) - int(b.number) })
	return tasks
}

// Doing names the task that a rank is in, or else the oldest that overlaps there.
func (m *Machine) Doing(rank int) (name string, busy bool) {
	if t := m.current(rank); t != nil {
		return t.Name, true
	}
	if tasks := m.overlapping(rank); len(tasks) > 0 {
		return tasks[0].Name, true
	}
	return "", false
}

// cancelOverlapping ends a task that has failed on one rank, and has outlasted the fail grace on others. It holds up
// nothing there, so they are not stuck.
func (m *Machine) cancelOverlapping(t *task) {
	if len(t.overlaps) > 0 && !t.interrupted {
		m.timeOut(t, t.fate+" "+job.Span(m.FailGrace)+" ago")
	}
}
