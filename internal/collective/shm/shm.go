// Package shm carries frames between two processes through memory that both have mapped.
//
// Each direction is a queue with one writer and one reader: a ring of slots, and a ring of bytes. A slot's sequence
// number publishes it, so a payload that fits in the slot comes with it. The reader's progress is read
// only when the queue seems full.
//
// A larger payload goes in a swap buffer if the writer holds one, and else in the ring. There are two of those, and each
// passes to the side that reads it. Where both sides send, each thus writes to the lines that it has just read, which
// are in its cache already. Lines of the ring must first be taken back from the reader.
//
// A Unix socket stays open beside the memory. A byte on it wakes a side that said it would sleep, and its end is how
// one side learns that the other is gone.
package shm

import (
	"errors"
	"io"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/collective/cache"
	"github.com/muster/muster/internal/collective/frame"
)

const (
	line     = cache.Line
	apart    = 2 * line // CPUs fetch lines in pairs
	page     = 4096
	numSlots = 128
	// ringFrames of the largest size fit in the ring.
	ringFrames = 4
)

// A slot is a pair of lines.
type slot struct {
	sequence atomic.Uint32 // 1 for the first frame
	length   uint32        // of the payload, plus its place times placeUnit
	header   frame.Header
	inline   [inlineSize]byte
}

const inlineSize = apart - 8 - frame.HeaderSize

func (s *slot) raw() []byte { return (*[apart]byte)(unsafe.Pointer(s))[:] }

// A place is where a payload lies.
type place uint32

const (
	inSlot place = iota
	inRing
	inSwap // the first of the two

	placeUnit = 1 << 30
)

// A swap is one side's view of a swap buffer. It holds the buffer while it has received it more often than sent it.
type swap struct {
	memory   []byte
	received atomic.Uint32
	sent     uint32
}

// control is the start of one direction's memory; the payloads' ring and one swap buffer follow it.
type control struct {
	slots       [numSlots]slot
	released    atomic.Uint64 // the reader's position
	_           [apart - 8]byte
	readerWaits atomic.Bool
	_           [apart - 4]byte
	writerWaits atomic.Bool
}

const controlSize = (int(unsafe.Sizeof(control{})) + page - 1) &^ (page - 1)

// A position counts frames and ring bytes since the start. Both wrap.
type position struct{ frames, bytes uint32 }

// next is the position after a frame that takes nothing from the ring.
func (p position) next() position { return position{p.frames + 1, p.bytes} }

func (p position) pack() uint64 { return uint64(p.frames)<<32 | uint64(p.bytes) }

func unpack(v uint64) position { return position{uint32(v >> 32), uint32(v)} }

// A queue is one side's view of one direction.
type queue struct {
	*control
	ring []byte
	at   position
}

// inRing returns where the next frame's payload of n bytes lies, and the position after that frame. Both sides work
// it out alike. A payload is never split: it skips the ring's end instead. It has its pages to itself, since a CPU
// reads ahead to the end of a page, and would take from the writer the lines that it is about to fill.
func (q *queue) inRing(n uint32) ([]byte, position) {
	size, start := uint32(len(q.ring)), q.at.bytes
	offset := start & (size - 1)
	if offset+n > size {
		start, offset = start+size-offset, 0
	}
	return q.ring[offset : offset+n], position{q.at.frames + 1, start + (n+page-1)&^(page-1)}
}

// Conn is a frame.Conn.
type Conn struct {
	memory []byte
	socket int
	swaps  [2]swap

	out      queue
	released position // the last that was seen of out.released
	copier   copier

	in        queue
	peeked    position // where Release moves to
	peekedIn  place
	published position // the last that was stored in in.released
	hungUp    bool
	wakeUps   [64]byte // not on the stack, from which the race detector would move it to the heap
}

// queueSize is one direction's memory for payloads of up to maxPayload bytes, a power of two and at least a page.
func queueSize(maxPayload int) int { return controlSize + (ringFrames+1)*maxPayload }

// New maps memory that Create made. It takes over socket, unless it fails. One side must be first and the other not.
func New(memory, socket int, first bool, maxPayload int) (*Conn, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(memory, &stat); err != nil {
		return nil, err
	}
	half := queueSize(maxPayload)
	if stat.Size != int64(2*half) {
		return nil, errors.New("shared memory of an unexpected size")
	}
	mapped, err := mapShared(memory, 2*half)
	if err != nil {
		return nil, err
	}
	c := &Conn{memory: mapped, socket: socket}
	view := func(i int) queue {
		b := mapped[i*half:][:half]
		c.swaps[i].memory = b[half-maxPayload:]
		return queue{control: (*control)(unsafe.Pointer(&b[0])), ring: b[controlSize : half-maxPayload]}
	}
	own := 1
	if first {
		own = 0
	}
	c.out, c.in = view(own), view(1-own)
	c.swaps[own].received.Store(1)
	return c, nil
}

func (c *Conn) Write(h *frame.Header, payload []byte) bool {
	q, n := &c.out, len(payload)
	s := &q.slots[q.at.frames%numSlots]
	room, next, where := s.inline[:], q.at.next(), inSlot
	if n > inlineSize {
		if where = c.choose(); where == inRing {
			room, next = q.inRing(uint32(n))
		} else {
			room = c.swaps[where-inSwap].memory
		}
	}
	if !c.fits(next) {
		c.released = unpack(q.released.Load())
		if !c.fits(next) {
			return false
		}
	}
	if n > 0 {
		c.copier.copy(room[:n], payload)
	}
	s.length, s.header = uint32(where)*placeUnit+uint32(n), *h
	s.sequence.Store(next.frames)
	q.at = next
	if q.readerWaits.Load() {
		c.wake(&q.readerWaits)
	}
	if where >= inSwap {
		c.swaps[where-inSwap].sent++
	}
	// Own the slot after next early. The reader is about to poll the next one, and would only take that back.
	ahead := q.slots[(next.frames+1)%numSlots].raw()
	if where != inSlot {
		n = 0
	}
	cache.Own(ahead[:apart-inlineSize+n])
	return true
}

// choose returns the place for a payload that is too large for a slot.
func (c *Conn) choose() place {
	for i := range c.swaps {
		if s := &c.swaps[i]; s.received.Load() != s.sent {
			return inSwap + place(i)
		}
	}
	return inRing
}

func (c *Conn) fits(next position) bool {
	return next.frames-c.released.frames <= numSlots && next.bytes-c.released.bytes <= uint32(len(c.out.ring))
}

func (c *Conn) Flush() bool { return true }

func (c *Conn) Peek() (*frame.Header, []byte, error) {
	q := &c.in
	s := &q.slots[q.at.frames%numSlots]
	if s.sequence.Load() != q.at.frames+1 {
		if c.hungUp {
			return nil, nil, io.EOF
		}
		return nil, nil, nil
	}
	var payload []byte
	length := s.length
	n, where := length%placeUnit, place(length/placeUnit)
	c.peeked, c.peekedIn = q.at.next(), where
	switch {
	case n > uint32(len(q.ring)/ringFrames) || where == inSlot && n > uint32(inlineSize):
		return nil, nil, frame.ErrCorrupt
	case where == inSlot:
		payload = s.inline[:n]
	case where == inRing:
		payload, c.peeked = q.inRing(n)
	default:
		payload = c.swaps[where-inSwap].memory[:n]
	}
	return &s.header, payload, nil
}

func (c *Conn) Release() {
	q := &c.in
	q.at = c.peeked
	if c.peekedIn >= inSwap {
		c.swaps[c.peekedIn-inSwap].received.Add(1)
	}
	// Up to a quarter of the queue may go untold: a frame takes at most half, with the end of the ring that it skips.
	if q.at.frames-c.published.frames < numSlots/4 && q.at.bytes-c.published.bytes < uint32(len(q.ring)/4) {
		return
	}
	c.published = q.at
	q.released.Store(q.at.pack())
	if q.writerWaits.Load() {
		c.wake(&q.writerWaits)
	}
}

// wake ignores errors: a full socket wakes the peer anyway, and a closed one is noticed by reading.
func (c *Conn) wake(waits *atomic.Bool) {
	if waits.Swap(false) {
		var wakeUp [1]byte
		_ = unix.Send(c.socket, wakeUp[:], unix.MSG_NOSIGNAL)
	}
}

func (c *Conn) Watch(room bool) (int, int16) {
	c.in.readerWaits.Store(true)
	if room {
		c.out.writerWaits.Store(true)
	}
	return c.socket, unix.POLLIN
}

func (c *Conn) Woken() {
	if n, err := unix.Read(c.socket, c.wakeUps[:]); n <= 0 && err != unix.EAGAIN && err != unix.EINTR {
		c.hungUp = true
	}
}

// InFlight is always false: the peer's mapping outlives ours.
func (c *Conn) InFlight() bool { return false }

func (c *Conn) Close() {
	_ = unix.Munmap(c.memory)
	_ = unix.Shutdown(c.socket, unix.SHUT_RDWR) // a forked child may hold the socket too
	_ = unix.Close(c.socket)
}
