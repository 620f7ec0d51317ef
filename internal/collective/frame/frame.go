// Package frame is what the collectives and their transports share: the unit that travels between two ranks, and the
// connection that carries it.
package frame

import (
	"errors"
	"unsafe"
)

// ErrCorrupt is the error of Peek when what has come is no frame.
var ErrCorrupt = errors.New("received a corrupt frame")

// Kind says what a frame is for.
type Kind uint64

const (
	Collective   Kind = iota // a piece of a group's current collective
	Message                  // a piece of what Send sends
	Credit                   // lets the sender of a Message go on
	Failure                  // the sender's group has failed; the payload says why
	Waiting                  // the sender has waited for long; the payload lists the missing ranks
	OtherMembers             // as Waiting, for a rank that seems to have given the group other members
	Epoch                    // carries nothing but its epoch
)

// A Stream is a sequence of frames that arrive in order. Streams share a connection but never wait for each other.
type Stream struct {
	Epoch uint64
	Group uint64
	Tag   int64
	Kind  Kind
}

// A Signature describes the call that sent a frame, so that the receiver can check it against its own.
type Signature struct {
	Bytes    int64
	Root     int32
	Verb     uint16
	Type, Op uint8
}

// A Header travels as it lies in memory: every supported platform is little-endian, and every bit pattern is valid.
type Header struct {
	Stream
	Signature
}

// HeaderSize is the size of a Header in bytes.
const HeaderSize = int(unsafe.Sizeof(Header{}))

// Raw is the header's own memory.
func (h *Header) Raw() []byte { return (*[HeaderSize]byte)(unsafe.Pointer(h))[:] }

// A Conn carries frames both ways between two ranks. No method blocks, and none needs a goroutine behind it.
//
// One goroutine at a time may write (Write, Flush), and one read (Peek, Release, Watch, Woken). InFlight and Close count
// as both.
type Conn interface {
	// Write takes the whole frame, or reports false and takes none of it.
	Write(h *Header, payload []byte) bool
	// Flush reports whether all that Write took has left this process.
	Flush() bool

	// Peek returns the next frame, which is valid until Release, or nil if none has come. The error is set once none
	// ever will.
	Peek() (*Header, []byte, error)
	// Release drops the frame that Peek returned.
	Release()

	// Watch returns what to pass to poll(2) in order to sleep until a frame comes or, if room is set, until writing
	// may get further. The caller must try once more between Watch and poll.
	Watch(room bool) (fd int, events int16)
	// Woken must follow each poll that reported the descriptor.
	Woken()

	// InFlight reports whether frames that were flushed could still be lost by closing.
	InFlight() bool
	Close()
}
