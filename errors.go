package muster

import (
	"context"
	"errors"
	"fmt"

	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// ErrClosed is the error of a call on a pool or group that has been closed.
var ErrClosed = errors.New("muster: use of a closed pool or group")

// TaskError is the error that a task returned on one rank, or its panic. The pool and its state are intact.
type TaskError struct {
	_       struct{} // literals must name their fields, so that more can be added
	Rank    int
	Task    string
	Message string // with the stack, after a panic
}

func (e *TaskError) Error() string {
	return fmt.Sprintf("task %s failed on rank %d: %s", e.Task, e.Rank, e.Message)
}

// RankDiedError tells that a call needed a rank which has died or left.
type RankDiedError struct {
	Rank     int
	ExitCode int // as a shell shows it, where it is known
	message  string
}

func (e *RankDiedError) Error() string { return e.message }

// TimeoutError tells who a call was still waiting for when its time ran out. If a context's deadline was the cause,
// it wraps context.DeadlineExceeded.
type TimeoutError struct {
	Ranks   []int // busy or missing
	message string
	cause   error
}

func (e *TimeoutError) Error() string { return e.message }
func (e *TimeoutError) Unwrap() error { return e.cause }

// publicError gives an error from the job the type that this package promises.
func publicError(err error) error {
	reply, _ := errors.AsType[proto.Error](err)
	switch {
	case errors.Is(err, client.ErrClosed):
		return ErrClosed
	case reply.Kind == proto.KindRankDied:
		return &RankDiedError{Rank: reply.Rank, ExitCode: reply.ExitCode, message: err.Error()}
	case reply.Kind == proto.KindTimeout && !errors.Is(err, context.Canceled):
		return &TimeoutError{Ranks: reply.Ranks, message: err.Error(), cause: err}
	}
	return err
}
