// Package shm carries frames between two processes through memory that both have mapped.
//
// Each direction is a queue with one writer and one reader: a ring of slots, one cache line each, and a ring of bytes
// for the payloads that do not fit in a slot. A slot's sequence number publishes it, so an empty frame costs one
// cache miss. The reader's progress is read only when the queue seems full.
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

	"github.com/muster/muster/internal/collective/frame"
)

const (
	line     = 64
	apart    = 2 * line // CPUs fetch lines in pairs
	page     = 4096
	numSlots = 128
	// ringFrames of the largest size fit in the ring.
	ringFrames = 4
)

type slot struct {
	sequence atomic.Uint32 // 1 for the first frame
	length   uint32
	header   frame.Header
	inline   [inlineSize]byte
}

const inlineSize = line - 8 - frame.HeaderSize

// control is the start of one direction's memory; the payloads' ring follows it.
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

// place returns where the next frame's payload of n bytes lies, and the position after that frame. Both sides work
// it out alike. A payload is never split: it skips the ring's end instead.
func (q *queue) place(s *slot, n uint32) ([]byte, position) {
	if n <= uint32(inlineSize) {
		return s.inline[:n], q.at.next()
	}
	size, start := uint32(len(q.ring)), q.at.bytes
	offset := start & (size - 1)
	if offset+n > size {
		start, offset = start+size-offset, 0
	}
	return q.ring[offset : offset+n], position{q.at.frames + 1, start + (n+line-1)&^(line-1)}
}

// Conn is a frame.Conn.
type Conn struct {
	memory []byte
	socket int

	out      queue
	released position // the last that was seen of out.released
	copier   copier

	in      queue
	peeked  position // where Release moves to
	hungUp  bool
	wakeUps [64]byte // not on the stack, from which the race detector would move it to the heap
}

// queueSize is one direction's memory for payloads of up to maxPayload bytes, which is a power of two.
func queueSize(maxPayload int) int { return controlSize + ringFrames*maxPayload }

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
	view := func(b []byte) queue { return queue{control: (*control)(unsafe.Pointer(&b[0])), ring: b[controlSize:]} }
	c := &Conn{memory: mapped, socket: socket, out: view(mapped[:half]), in: view(mapped[half:])}
	if !first {
		c.out, c.in = c.in, c.out
	}
	return c, nil
}

func (c *Conn) Write(h *frame.Header, payload []byte) bool {
	q := &c.out
	s := &q.slots[q.at.frames%numSlots]
	room, next := []byte(nil), q.at.next()
	if len(payload) > 0 { // a barrier is short enough for this call to show
		room, next = q.place(s, uint32(len(payload)))
	}
	if !c.fits(next) {
		c.released = unpack(q.released.Load())
		if !c.fits(next) {
			return false
		}
	}
	if len(payload) > 0 {
		c.copier.copy(room, payload)
	}
	s.length, s.header = uint32(len(payload)), *h
	s.sequence.Store(next.frames)
	q.at = next
	// Own the slot after next early. The reader is about to poll the next one, and would only take that back.
	prefetchForWriting(&q.slots[(next.frames+1)%numSlots])
	if q.readerWaits.Load() {
		c.wake(&q.readerWaits)
	}
	return true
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
	c.peeked = q.at.next()
	if length := s.length; length > uint32(len(q.ring)/ringFrames) {
		return nil, nil, frame.ErrCorrupt
	} else if length > 0 {
		payload, c.peeked = q.place(s, length)
	}
	return &s.header, payload, nil
}

func (c *Conn) Release() {
	q := &c.in
	q.at = c.peeked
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
