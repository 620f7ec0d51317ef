package collective

import (
	"encoding/json"
	"fmt"
	"maps"
	"time"

	"github.com/muster/muster/internal/collective/frame"
)

// A notice is the payload of a Failure, Waiting or Namesake frame.
type notice struct {
	Error   *Error
	Call    uint64 // the number of the call that failed
	Missing []int
}

// maxNotices of one peer are kept.
const maxNotices = 1 << 16

type noticeKey struct {
	epoch, group uint64
	kind         frame.Kind
}

// note keeps a notice that has come, in place of any earlier one like it.
func (l *link) note(h *frame.Header, payload []byte) {
	var n notice
	if json.Unmarshal(payload, &n) != nil {
		return
	}
	if l.notices == nil {
		l.notices = map[noticeKey]notice{}
	}
	epoch := l.endpoint.epoch.Load()
	maps.DeleteFunc(l.notices, func(k noticeKey, _ notice) bool { return k.epoch < epoch })
	switch key := (noticeKey{h.Epoch, h.Group, h.Kind}); {
	case n.Error == nil && len(n.Missing) == 0: // the wait is over
		delete(l.notices, key)
	case len(l.notices) >= maxNotices:
		l.ended = fmt.Errorf("it has told of more than %d groups that have failed or are held up", maxNotices)
	default:
		l.notices[key] = n
	}
}

func (l *link) notice(s *frame.Stream, kind frame.Kind) notice {
	l.reading.Lock()
	defer l.reading.Unlock()
	return l.notices[noticeKey{s.Epoch, s.Group, kind}]
}

// post sends a notice to each link without waiting. Where there is no room, or no connection yet, the courier takes over.
func (e *Endpoint) post(links []*link, s *frame.Stream, kind frame.Kind, n notice) {
	p := &parcel{header: frame.Header{Stream: frame.Stream{Epoch: s.Epoch, Group: s.Group, Kind: kind}}, payload: n.encode()}
	for _, l := range links {
		l.writing.Lock()
		for len(l.outbox) > 0 && l.outbox[0].header.Epoch < s.Epoch && l.conn == nil {
			l.outbox = l.outbox[1:] // or a link that is never made would collect one for each failed task
		}
		l.outbox = append(l.outbox, p)
		l.writing.Unlock()
		l.deliver(0)
	}
	e.callCourier()
}

// encode abridges what would not fit in the smallest frame.
func (n notice) encode() []byte {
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

// deliver sends the outbox, and word of the epoch if that is news. It reports whether there is no need to try again.
func (l *link) deliver(epoch uint64) bool {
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

func (e *Endpoint) callCourier() {
	select {
	case e.mail <- struct{}{}:
	default:
	}
}

// courier sends what no call waits to send. It rests between rounds, so that a stream of short tasks costs a frame
// now and then, not one per task.
func (e *Endpoint) courier() {
	const shortest, longest = 10 * time.Millisecond, 250 * time.Millisecond
	for rest := shortest; ; {
		select {
		case <-e.ctx.Done():
			return
		case <-e.mail:
		}
		done := true
		for _, l := range e.links {
			if l != nil && !l.deliver(e.epoch.Load()) {
				done = false
			}
		}
		if done {
			rest = shortest
		} else {
			rest = min(2*rest, longest)
			e.callCourier()
		}
		if !e.pause(rest) {
			return
		}
	}
}
