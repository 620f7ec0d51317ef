package collective

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/collective/reduce"
)

// Reason classifies an Error.
type Reason uint8

const (
	Gone     Reason = iota + 1 // Ranks died, left or cannot be reached
	MovedOn                    // Ranks finished the task without making the call
	Aborted                    // Abort was called for the task
	Mismatch                   // Ranks made different calls
	Timeout                    // a deadline passed while Ranks were missing
	Canceled                   // Ranks gave up, their context being cancelled
	Invalid                    // Ranks made a call that cannot be carried out
	Closed                     // this rank's endpoint is closed
	Local                      // this rank lacks a resource, such as descriptors or memory; the other members get Gone
)

// Error is why a call failed. Ranks that fail because another did get that rank's Error, unless its
// Reason is Local.
type Error struct {
	Reason Reason
	Ranks  []int // world ranks, as are those in Text
	Text   string
	// OtherGroup is the id of the other group, where Ranks gave one name to different lists of members.
	OtherGroup uint64
	cause      error // from Fail, Abort or the context; it stays on this rank
}

func (e *Error) Error() string { return e.Text }

func (e *Error) Unwrap() error { return e.cause }

// Is makes a Timeout look the same on every rank, whichever one's deadline passed first.
func (e *Error) Is(target error) bool {
	return e.Reason == Timeout && target == context.DeadlineExceeded
}

// A localError is a failure of this process, for which no peer is to blame.
type localError struct{ error }

func (e localError) Unwrap() error { return e.error }

// shortages are the errors of sockets that tell of this process or host, rather than of the other end.
var shortages = []error{
	unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS, unix.ENOSPC, unix.EADDRNOTAVAIL, unix.EADDRINUSE,
}

func isLocal(err error) bool {
	_, marked := errors.AsType[localError](err)
	return marked || slices.ContainsFunc(shortages, func(shortage error) bool { return errors.Is(err, shortage) })
}

// The verbs of a frame.Signature.
const (
	barrier = iota
	broadcast
	reduceToRoot
	allReduce
	allGather
	gather
	scatter
	reduceScatter
	allToAll
	message
)

var verbs = [...]string{
	"Barrier", "Broadcast", "Reduce", "AllReduce", "AllGather", "Gather", "Scatter", "ReduceScatter", "AllToAll", "Send",
}

// describe gives, for example, "Reduce(sum, 256 float32, root 1)".
func describe(s frame.Signature) string {
	t := reduce.Type(s.Type)
	if int(s.Verb) >= len(verbs) || !t.Valid() {
		return "an unknown call"
	}
	arguments := fmt.Sprintf("%d %v", s.Bytes/int64(t.Size()), t)
	switch s.Verb {
	case barrier:
		return verbs[barrier]
	case reduceToRoot, allReduce, reduceScatter:
		arguments = fmt.Sprintf("%v, %s", reduce.Op(s.Op), arguments)
	}
	switch s.Verb {
	case broadcast, reduceToRoot, gather, scatter:
		arguments += fmt.Sprintf(", root %d", s.Root)
	}
	return fmt.Sprintf("%s(%s)", verbs[s.Verb], arguments)
}
