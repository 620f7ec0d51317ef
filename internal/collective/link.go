package collective

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/collective/frame"
)

// A link is all that this rank has to do with one other. It exists from the start; its connection comes on demand.
type link struct {
	endpoint *Endpoint
	rank     int

	card     atomic.Pointer[card]
	dialOnce sync.Once
	lost     atomic.Pointer[loss]
	sleepers atomic.Int32

	// These are set with both locks held, writing first.
	conn       frame.Conn
	maxPayload int
	shared     bool

	writing   sync.Mutex
	header    frame.Header // here so that a caller's need not be on the heap
	outbox    []*parcel    // notices, for the courier
	announced uint64       // the latest epoch that the courier has sent

	reading     sync.Mutex
	state       connectState
	first, last *parcel // frames set aside, oldest first
	aside       int     // what they weigh
	spare       []*parcel
	held        *parcel               // what take returned, unless that lies in conn
	claimed     map[frame.Stream]bool // by a Send or Recv in progress
	notices     map[noticeKey]notice
	epoch       uint64 // the latest that the peer is known to have reached
	heard       bool   // a frame has come
	localErr    error  // why this rank could not make the connection
	ended       error  // why conn will bring no more
}

// A loss is word that the peer is gone, from anywhere but the connection itself.
type loss struct {
	cause    error
	at       time.Time
	reported bool // through Fail, rather than found by trying to connect
}

// A parcel is a frame in this process's own memory.
type parcel struct {
	header  frame.Header
	payload []byte
	next    *parcel
}

// maxAside bounds what one peer may send ahead of the calls that want it. It cannot be made to wait instead, since
// the frame that a call does want may be behind the others.
const maxAside = 8 << 30

// weight is roughly the memory of a parcel with this payload.
func weight(payload []byte) int { return 128 + len(payload) }

// write reports whether the connection took the frame, and whether it has left the process.
func (l *link) write(h *frame.Header, payload []byte) (taken, flushed bool) {
	l.writing.Lock()
	// Notices go first, or a peer could see this rank move on before it learns why.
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
	if l.first != nil {
		if previous, p := l.findAside(s); p != nil {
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
	l.wake(nil) // reading our frame may have buffered a sleeper's, and poll would not show that
}

// has reports whether take would return a frame.
func (l *link) has(s *frame.Stream) bool {
	l.reading.Lock()
	_, p := l.findAside(s)
	found := p != nil
	if !found {
		h, _ := l.readUntil(s, 0, nil)
		found = h != nil
	}
	l.reading.Unlock()
	return found
}

// findAside also drops the frames of past epochs that it comes across.
func (l *link) findAside(s *frame.Stream) (previous, p *parcel) {
	for p = l.first; p != nil && p.header.Stream != *s; {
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

// readUntil sets frames aside until one of stream s is next, which it returns, or until there are no more. It wakes the
// sleepers that may want them, apart from the reader.
func (l *link) readUntil(s *frame.Stream, spins int, reader *sleeper) (*frame.Header, []byte) {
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
			l.heard = true
			return h, payload
		default:
			l.heard = true
			l.setAside(h, payload)
			l.conn.Release()
		}
		l.wake(reader)
	}
	return nil, nil
}

func (l *link) setAside(h *frame.Header, payload []byte) {
	l.epoch = max(l.epoch, h.Epoch)
	switch {
	case h.Kind == frame.Epoch || h.Epoch < l.endpoint.epoch.Load():
		return
	case h.Kind == frame.Failure || h.Kind == frame.Waiting || h.Kind == frame.Namesake:
		l.note(h, payload)
		return
	case l.aside+weight(payload) > maxAside:
		l.ended = fmt.Errorf("it has sent more than %d GiB that no call here has received", maxAside>>30)
		return
	}
	l.aside += weight(payload)
	var p *parcel
	if n := len(l.spare); n > 0 {
		p, l.spare = l.spare[n-1], l.spare[:n-1]
	} else {
		p = new(parcel)
	}
	*p = parcel{header: *h, payload: append(p.payload[:0], payload...)}
	if l.last == nil {
		l.first = p
	} else {
		l.last.next = p
	}
	l.last = p
}

func (l *link) unlink(previous, p *parcel) {
	if previous == nil {
		l.first = p.next
	} else {
		previous.next = p.next
	}
	if l.last == p {
		l.last = previous
	}
	p.next = nil
	l.aside -= weight(p.payload)
}

func (l *link) recycle(p *parcel) {
	const keep = 8
	if len(l.spare) < keep {
		l.spare = append(l.spare, p)
	}
}

func (l *link) wake(except *sleeper) {
	if l.sleepers.Load() > 0 {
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

// lateNews is how long a lost peer's last frames may still be on their way, if its connection has not ended. If it
// never had one, it is how long the report of who went first may be.
const lateNews = 500 * time.Millisecond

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
		return time.Since(lost.at) > lateNews, lost.cause
	}
	onTheirWay := l.ended == nil && !l.shared && l.state >= greeting
	return !onTheirWay || min(time.Since(lost.at), time.Since(since)) > lateNews, lost.cause
}

func (l *link) silent() bool {
	l.reading.Lock()
	defer l.reading.Unlock()
	return !l.heard
}

func (l *link) movedOn(from uint64) bool {
	l.reading.Lock()
	defer l.reading.Unlock()
	return l.epoch > from
}

// delivering reports whether closing now could lose something that the peer may want.
func (l *link) delivering() bool {
	l.deliver(0)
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
	l.conn, l.first, l.last, l.spare = nil, nil, nil, nil
}
