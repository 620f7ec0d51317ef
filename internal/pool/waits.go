package pool

import (
	"fmt"
	"slices"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// Barriers and collectives are not the pool's, but only it knows when a rank waits in one for a rank that will not come.

// Task tells of the task that a rank is in.
type Task struct {
	Number       uint64 // 0 if it is in none
	Name         string
	Driver       Client
	BarrierError *proto.Error // why no barrier can be passed in it any more
}

// TaskOf returns the task that a rank is in.
func (m *Machine) TaskOf(rank int) Task {
	if t := m.current(rank); t != nil {
		return Task{t.number, t.Name, t.driver.id, t.barrierError}
	}
	return Task{}
}

func (m *Machine) failBarrier(t *task, rank int, why string) {
	t.barrierError = &proto.Error{Kind: proto.KindAborted, Rank: rank, Message: why}
	m.do(FailBarrier{t.number, *t.barrierError})
}

// failBarrierOnce releases the ranks that would wait in a barrier for one that has left.
func (m *Machine) failBarrierOnce(t *task, rank int) {
	if t.unfinished > 0 && t.barrierError == nil {
		m.failBarrier(t, rank, leftTask(rank, t))
	}
}

// AbsentPeer looks, among the ranks that a collective of this rank awaits, for one that is not in its task. One that
// is linked says so itself when it leaves, after what it has sent; our word could overtake that.
func (m *Machine) AbsentPeer(rank int, awaited job.RankSet, linked func(rank int) bool) (over proto.TaskOver, found bool) {
	t := m.current(rank)
	if t == nil {
		return over, false
	}
	for _, other := range awaited {
		switch {
		case !t.Ranks.Has(other):
			return proto.TaskOver{Task: t.number, Rank: other, Why: fmt.Sprintf("task %s does not run on rank %d", t.Name, other)}, true
		case !slices.Contains(m.workers[other].assigned, t) && !linked(other):
			return proto.TaskOver{Task: t.number, Rank: other, Why: leftTask(other, t)}, true
		}
	}
	return over, false
}

func leftTask(rank int, t *task) string {
	return fmt.Sprintf("lost rank %d, which has left task %s", rank, t.Name)
}
