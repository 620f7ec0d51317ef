package collective

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/collective/frame"
)

// A link is this rank's state for one peer. It exists from the start; its connection comes on demand.
type link struct {
	endpoint *Endpoint
	rank     int

	address  atomic.Pointer[address]
	dialOnce sync.Once
	lost     atomic.Pointer[loss]
	waiters  atomic.Int32

	// These are set with both locks held, writing first.
	conn       frame.Conn
	maxPayload int
	shared     bool

	writing   sync.Mutex
	header    frame.Header   // here so that a caller's need not be on the heap
	outbox    []*queuedFrame // control messages, for the control sender
	announced uint64         // the latest epoch that the control sender has sent

	reading                        sync.Mutex
	state                          connectState
	unexpectedHead, unexpectedTail *queuedFrame // frames that no call has asked for yet
	unexpectedBytes                int          // their footprint
	freeFrames                     []*queuedFrame
	held                           *queuedFrame          // what take returned, unless that lies in conn
	claimed                        map[frame.Stream]bool // by a Send or Recv in progress
	controls                       map[controlKey]control
	epoch                          uint64 // the latest that the peer is known to have reached
	received                       bool   // a frame has come
	localErr                       error  // why this rank could not make the connection
	ended                          error  // why conn will bring no more
}

// A loss records that the peer is gone, where that was not learned from the connection.
type loss struct {
	cause    error
	at       time.Time
	reported bool // through Fail, rather than found by trying to connect
}

// A queuedFrame is a frame in this process's own memory.
type queuedFrame struct {
	header  frame.Header
	payload []byte
	next    *queuedFrame
}

// maxUnexpected bounds what one peer may send ahead of the calls that want it. It cannot be made to wait instead, since
// the frame that a call does want may be behind the others.
const maxUnexpected = 8 << 30

// footprint is roughly the memory of a queuedFrame with this payload.
func footprint(payload []byte) int { return 128 + len(payload) }

// write reports whether the connection took the frame, and whether it has left the process.
func (l *link) write(h *frame.Header, payload []byte) (taken, flushed bool) {
	l.writing.Lock()
	// Control messages go first, or a peer could see this rank move on before it learns why.
	if l.conn != nil && (len(l.outbox) == 0 || l.emptyOutbox()) {
		l.header = *h
		taken = l.conn.Write(&l.header, payload)
		flushed = taken && (l.shared || l.conn.Flush())
	}
	l.writing.Unlock()
	return taken, flushed
}

func (l *link) flush() bool {
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.conn != nil && l.conn.Flush()
}

// chunk is the largest payload that the connection takes, or 0 while there is none.
func (l *link) chunk() int {
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.maxPayload
}

// take returns the stream's next frame, or nil if it has not come after so many more tries. With a frame comes the
// reading lock, so the caller must release it without waiting for anything.
func (l *link) take(s *frame.Stream, spins int) (*frame.Header, []byte) {
	l.reading.Lock()
	if l.unexpectedHead != nil {
		if previous, p := l.findUnexpected(s); p != nil {
			l.unlink(previous, p)
			l.held = p
			return &p.header, p.payload
		}
	}
	if !l.shared {
		spins /= systemCallCost
	}
	h, payload := l.readUntil(s, spins, nil)
	if h == nil {
		l.reading.Unlock()
	}
	return h, payload
}

func (l *link) release() {
	if l.held != nil {
		l.recycle(l.held)
		l.held = nil
	} else {
		l.conn.Release()
	}
	l.reading.Unlock()
	l.wake(nil) // reading our frame may have buffered a waiter's, and poll would not show that
}

// has reports whether take would return a frame.
func (l *link) has(s *frame.Stream) bool {
	l.reading.Lock()
	_, p := l.findUnexpected(s)
	found := p != nil
	if !found {
		h, _ := l.readUntil(s, 0, nil)
		found = h != nil
	}
	l.reading.Unlock()
	return found
}

// findUnexpected also drops the frames of past epochs that it comes across.
func (l *link) findUnexpected(s *frame.Stream) (previous, p *queuedFrame) {
	for p = l.unexpectedHead; p != nil && p.header.Stream != *s; {
		next := p.next
		if p.header.Epoch < l.endpoint.epoch.Load() {
			l.unlink(previous, p)
			l.recycle(p)
		} else {
			previous = p
		}
		p = next
	}
	return previous, p
}

// readUntil queues frames until one of stream s is next, which it returns, or until there are no more. It wakes the
// waiters that may want them, apart from the reader.
func (l *link) readUntil(s *frame.Stream, spins int, reader *waiter) (*frame.Header, []byte) {
	for l.conn != nil && l.ended == nil {
		h, payload, err := l.conn.Peek()
		switch {
		case err != nil:
			l.ended = err
		case h == nil && spins > 0:
			spins--
			continue
		case h == nil:
			return nil, nil
		case s != nil && h.Stream == *s:
			l.received = true
			return h, payload
		default:
			l.received = true
			l.enqueue(h, payload)
			l.conn.Release()
		}
		l.wake(reader)
	}
	return nil, nil
}

func (l *link) enqueue(h *frame.Header, payload []byte) {
	l.epoch = max(l.epoch, h.Epoch)
	switch {
	case h.Kind == frame.Epoch || h.Epoch < l.endpoint.epoch.Load():
		return
	case h.Kind == frame.Failure || h.Kind == frame.Waiting || h.Kind == frame.OtherMembers:
		l.recordControl(h, payload)
		return
	case l.unexpectedBytes+footprint(payload) > maxUnexpected:
		l.ended = fmt.Errorf("it has sent more than %d GiB that no call here has received", maxUnexpected>>30)
		return
	}
	l.unexpectedBytes += footprint(payload)
	var p *queuedFrame
	if n := len(l.freeFrames); n > 0 {
		p, l.freeFrames = l.freeFrames[n-1], l.freeFrames[:n-1]
	} else {
		p = new(queuedFrame)
	}
	*p = queuedFrame{header: *h, payload: append(p.payload[:0], payload...)}
	if l.unexpectedTail == nil {
		l.unexpectedHead = p
	} else {
		l.unexpectedTail.next = p
	}
	l.unexpectedTail = p
}

func (l *link) unlink(previous, p *queuedFrame) {
	if previous == nil {
		l.unexpectedHead = p.next
	} else {
		previous.next = p.next
	}
	if l.unexpectedTail == p {
		l.unexpectedTail = previous
	}
	p.next = nil
	l.unexpectedBytes -= footprint(p.payload)
}

func (l *link) recycle(p *queuedFrame) {
	const keep = 8
	if len(l.freeFrames) < keep {
		l.freeFrames = append(l.freeFrames, p)
	}
}

func (l *link) wake(except *waiter) {
	if l.waiters.Load() > 0 {
		l.endpoint.wake(except)
	}
}

// claim keeps two calls with one tag from mixing their frames.
func (l *link) claim(s frame.Stream) bool {
	l.reading.Lock()
	defer l.reading.Unlock()
	if l.claimed[s] {
		return false
	}
	if l.claimed == nil {
		l.claimed = map[frame.Stream]bool{}
	}
	l.claimed[s] = true
	return true
}

func (l *link) unclaim(s frame.Stream) {
	l.reading.Lock()
	delete(l.claimed, s)
	l.reading.Unlock()
	l.wake(nil)
}

// lossGrace is how long a call waits before it blames a lost peer. The peer's last frames may still be in flight, or, if
// it never connected, the job may be about to report that another rank died first.
const lossGrace = 500 * time.Millisecond

// gone reports whether all that the peer will ever send has been read, and the cause. since is when the wait began.
func (l *link) gone(since time.Time) (bool, error) {
	lost := l.lost.Load() // first, so that what it sent before is read below
	l.reading.Lock()
	defer l.reading.Unlock()
	l.readUntil(nil, 0, nil)
	if lost == nil {
		return l.ended != nil, l.ended
	}
	if l.conn == nil && !lost.reported {
		return time.Since(lost.at) > lossGrace, lost.cause
	}
	inFlight := l.ended == nil && !l.shared && l.state >= handshaking
	return !inFlight || min(time.Since(lost.at), time.Since(since)) > lossGrace, lost.cause
}

func (l *link) silent() bool {
	l.reading.Lock()
	defer l.reading.Unlock()
	return !l.received
}

func (l *link) movedOn(from uint64) bool {
	l.reading.Lock()
	defer l.reading.Unlock()
	return l.epoch > from
}

// delivering reports whether closing now could lose something that the peer may want.
func (l *link) delivering() bool {
	l.flushControl(0)
	l.writing.Lock()
	defer l.writing.Unlock()
	l.reading.Lock()
	defer l.reading.Unlock()
	l.readUntil(nil, 0, nil) // the peer may be lingering too
	return l.conn != nil && l.ended == nil && l.lost.Load() == nil && l.conn.InFlight()
}

func (l *link) close() {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.reading.Lock()
	defer l.reading.Unlock()
	if l.conn != nil {
		l.conn.Close()
	}
	l.conn, l.unexpectedHead, l.unexpectedTail, l.freeFrames = nil, nil, nil, nil
}
