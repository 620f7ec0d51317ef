package pool

import (
	"fmt"
	"slices"

	"github.com/muster/muster/internal/wire/proto"
)

// This file keeps a stream that is not being read from holding up the tasks behind it. Its driver is told of them
// with each item, and buffers the item; when it can buffer no more, those tasks fail.

// behind lists the tasks that a rank has after t, if it has yet to finish t.
func (m *Machine) behind(t *task, rank int) []*task {
	w := &m.workers[rank]
	if i := slices.Index(w.assigned, t); i >= 0 {
		return slices.Concat(w.assigned[i+1:], w.queued)
	}
	return nil
}

// streamsAhead lists the open streams that a task waits behind.
func (m *Machine) streamsAhead(t *task) (streams []*task) {
	for _, rank := range t.Ranks {
		for _, other := range m.workers[rank].assigned {
			if other.streams && !other.answered && other.number < t.number && !slices.Contains(streams, other) {
				streams = append(streams, other)
			}
		}
	}
	return streams
}

// blocks reports whether a task waits behind a stream.
func (m *Machine) blocks(stream *task) bool {
	return m.state == pausing || len(m.tasks) > 1 && slices.ContainsFunc(stream.Ranks, func(rank int) bool {
		w := &m.workers[rank]
		i := slices.Index(w.assigned, stream)
		return i >= 0 && len(w.assigned)+len(w.queued) > i+1
	})
}

func (m *Machine) tellBlocking(stream *task) {
	m.do(Send{To: stream.driver.id, Message: proto.Blocking{Task: stream.call}})
}

// failBehind ends the calls that wait behind a stream. The tasks of a driver that has left stay queued.
func (m *Machine) failBehind(stream *task) {
	if stream == nil {
		return
	}
	if m.state == pausing {
		for _, r := range m.openers {
			m.reply(r, proto.Refuse(fmt.Errorf("the repair waits behind the stream %s, whose buffer is full", stream.Name)))
		}
		m.openers = nil
	}
	for _, rank := range stream.Ranks {
		for _, t := range m.behind(stream, rank) {
			if t.answered || t.driver.gone {
				continue
			}
			advice := "read or close it"
			if t.driver != stream.driver {
				advice = "another driver has it open, and does not read it"
			}
			why := fmt.Errorf("task %s waits behind the stream %s, whose buffer is full: %s", t.Name, stream.Name, advice)
			m.interrupt(t, "was dropped, as it waited behind a stream", proto.Refuse(why))
		}
	}
	m.dispatchAll()
}
