package collective

import (
	"encoding/json"
	"fmt"
	"maps"
	"time"

	"github.com/muster/muster/internal/collective/frame"
)

// A control message is the payload of a Failure, Waiting or OtherMembers frame.
type control struct {
	Error   *Error
	Call    uint64 // the number of the call that failed
	Missing []int
}

// maxControls is how many control messages of one peer are kept.
const maxControls = 1 << 16

type controlKey struct {
	epoch, group uint64
	kind         frame.Kind
}

// recordControl keeps a control message that has come, in place of any earlier one like it.
func (l *link) recordControl(h *frame.Header, payload []byte) {
	var n control
	if json.Unmarshal(payload, &n) != nil {
		return
	}
	if l.controls == nil {
		l.controls = map[controlKey]control{}
	}
	epoch := l.endpoint.epoch.Load()
	maps.DeleteFunc(l.controls, func(k controlKey, _ control) bool { return k.epoch < epoch })
	switch key := (controlKey{h.Epoch, h.Group, h.Kind}); {
	case n.Error == nil && len(n.Missing) == 0: // the wait is over
		delete(l.controls, key)
	case len(l.controls) >= maxControls:
		l.ended = fmt.Errorf("it has told of more than %d groups that have failed or are held up", maxControls)
	default:
		l.controls[key] = n
	}
}

func (l *link) control(s *frame.Stream, kind frame.Kind) control {
	l.reading.Lock()
	defer l.reading.Unlock()
	return l.controls[controlKey{s.Epoch, s.Group, kind}]
}

// sendControl sends a control message to each link without waiting. Where there is no room, or no connection yet,
// runControlSender takes over.
func (e *Endpoint) sendControl(links []*link, s *frame.Stream, kind frame.Kind, n control) {
	p := &queuedFrame{payload: n.encode()}
	p.header.Stream = frame.Stream{Epoch: s.Epoch, Group: s.Group, Kind: kind}
	for _, l := range links {
		l.writing.Lock()
		for len(l.outbox) > 0 && l.outbox[0].header.Epoch < s.Epoch && l.conn == nil {
			l.outbox = l.outbox[1:] // or a link that is never made would collect one for each failed task
		}
		l.outbox = append(l.outbox, p)
		l.writing.Unlock()
		l.flushControl(0)
	}
	e.wakeControlSender()
}

// encode abridges what would not fit in the smallest frame.
func (n control) encode() []byte {
	const ranks, text = 512, 1500 // JSON may take 6 bytes for one
	n.Missing = n.Missing[:min(len(n.Missing), ranks)]
	if e := n.Error; e != nil {
		short := *e
		short.Ranks, short.Text = e.Ranks[:min(len(e.Ranks), ranks)], e.Text[:min(len(e.Text), text)]
		n.Error = &short
	}
	payload, _ := json.Marshal(n) // plain data
	return payload
}

// flushControl sends the outbox, and the epoch if the peer has not been told. It reports whether that is done.
func (l *link) flushControl(epoch uint64) bool {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.conn == nil || l.lost.Load() != nil {
		return true
	}
	if !l.emptyOutbox() {
		return false
	}
	if epoch > l.announced {
		l.header = frame.Header{Stream: frame.Stream{Epoch: epoch, Kind: frame.Epoch}}
		if !l.conn.Write(&l.header, nil) {
			return false
		}
		l.announced = epoch
	}
	return l.conn.Flush()
}

func (l *link) emptyOutbox() bool {
	for ; len(l.outbox) > 0; l.outbox = l.outbox[1:] {
		if p := l.outbox[0]; !l.conn.Write(&p.header, p.payload) {
			return false
		}
	}
	return true
}

func (e *Endpoint) wakeControlSender() {
	select {
	case e.controlPending <- struct{}{}:
	default:
	}
}

// runControlSender sends what no call waits to send. It pauses between rounds, so that a stream of short tasks costs
// a frame now and then, not one per task.
func (e *Endpoint) runControlSender() {
	const shortest, longest = 10 * time.Millisecond, 250 * time.Millisecond
	for rest := shortest; ; {
		select {
		case <-e.ctx.Done():
			return
		case <-e.controlPending:
		}
		done := true
		for _, l := range e.links {
			if l != nil && !l.flushControl(e.epoch.Load()) {
				done = false
			}
		}
		if done {
			rest = shortest
		} else {
			rest = min(2*rest, longest)
			e.wakeControlSender()
		}
		if !e.pause(rest) {
			return
		}
	}
}
