package pool

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/muster/muster/internal/wire/proto"
)

// This file is the flow control of items and output, on their way from workers to a driver. The sender waits for the
// driver's acknowledgement of each, so nothing piles up in between.

// MaxUnackedPerRank is above the two streams of output that a rank has on their way to a driver. It may also have an
// item of each task.
const MaxUnackedPerRank = 16

// unacked is a request whose reply waits for a driver's acknowledgement.
type unacked struct {
	request Request
	task    *task // nil for output
}

// ErrUnwanted refuses an item or output that no driver will take.
var ErrUnwanted = errors.New("the driver no longer listens")

func (m *Machine) passItem(r Request, item proto.Item) error {
	t := m.running(r.Process.Rank, item.Task)
	if t == nil || t.answered {
		return ErrUnwanted
	}
	t.streams = true
	err := m.pass(t.driver, r, t, proto.Item{Task: t.call, Rank: r.Process.Rank})
	if err == nil && !t.overlaps[r.Process.Rank] && m.blocks(t) {
		m.tellBlocking(t)
	}
	return err
}

// pass sends a driver a message to acknowledge. The driver may be nil, if it has gone.
func (m *Machine) pass(d *driver, r Request, t *task, message any) error {
	if d == nil || d.gone {
		return ErrUnwanted
	}
	if most := (MaxUnackedPerRank + len(d.tasks)) * len(m.workers); len(d.unacked) >= most {
		return fmt.Errorf("the driver has yet to acknowledge %d messages", most)
	}
	d.sent++
	d.unacked[d.sent] = unacked{Request{From: r.From, Call: r.Call}, t}
	m.do(Send{d.id, d.sent, message, r.Body})
	return nil
}

func (m *Machine) acknowledge(d *driver, call uint64, reply any) {
	if d == nil {
		return
	}
	if u, pending := d.unacked[call]; pending {
		delete(d.unacked, call)
		m.reply(u.request, reply)
	}
}

func (m *Machine) acknowledgeWhere(d *driver, choose func(unacked) bool, reply any) {
	if len(d.unacked) == 0 { // as at the end of most tasks
		return
	}
	for _, call := range slices.Sorted(maps.Keys(d.unacked)) {
		if choose(d.unacked[call]) {
			m.acknowledge(d, call, reply)
		}
	}
}

func (m *Machine) refuseUnacked(d *driver, choose func(unacked) bool) {
	m.acknowledgeWhere(d, choose, proto.Refuse(ErrUnwanted))
}

// stopAwaitingOutputAcks keeps a driver that is suspended from holding up the end of the workers. What it was sent is
// on its way, and the rest goes to the job's own output.
func (m *Machine) stopAwaitingOutputAcks() {
	for _, id := range slices.Sorted(maps.Keys(m.drivers)) {
		m.acknowledgeWhere(m.drivers[id], func(u unacked) bool { return u.task == nil }, proto.OK{})
	}
}
