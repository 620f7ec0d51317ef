// Package client is the side of a rank, a driver or a command that talks to a job.
package client

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// CancelTime is how long a cancelled call waits for the leader to say who was missing.
const CancelTime = time.Second

// ErrClosed is the error of calls on a session that was closed from this side.
var ErrClosed = errors.New("closed")

// Session is one connection to a job. It is safe for concurrent use.
type Session struct {
	link   wire.Link
	done   chan struct{}
	hidden atomic.Bool

	mu          sync.Mutex
	last        uint64
	calls       map[uint64]func(wire.Frame) bool
	unsolicited func(wire.Frame)
	err         error
}

// New takes over a link. The first call must be Hello.
func New(link wire.Link) *Session {
	s := &Session{link: link, done: make(chan struct{}), calls: map[uint64]func(wire.Frame) bool{}}
	go s.read()
	return s
}

// Hello introduces the client. For a rank it returns once every agent has joined.
func (s *Session) Hello(ctx context.Context, as job.Process) (proto.Place, error) {
	return Ask[proto.Place](ctx, s, proto.HelloAs(as))
}

// Handle names the function for frames that are no reply. It runs on the session's reader, and takes over bodies.
func (s *Session) Handle(unsolicited func(wire.Frame)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unsolicited = unsolicited
}

func (s *Session) read() {
	defer close(s.done)
	err := wire.Serve(s.link, s.dispatch)
	if _, explained := errors.AsType[proto.Error](err); !explained {
		err = fmt.Errorf("the job has ended: %s", wire.Why(err))
	}
	s.fail(err)
	s.link.Close()
}

func (s *Session) dispatch(f wire.Frame) {
	s.mu.Lock()
	reply, unsolicited := s.calls[f.Call], s.unsolicited
	s.mu.Unlock()
	switch m := f.Message.(type) {
	case proto.Task, proto.Item, proto.Output: // their Call is not one of ours
		reply = nil
	case proto.Dump:
		s.Send(wire.Frame{Message: m, Body: wire.Bytes(s.stacks())})
		return
	case wire.TooLarge:
		f.Message = proto.Refuse(m)
	case proto.Error:
		if f.Call == 0 { // the agent says why it hangs up
			s.fail(m)
			return
		}
	}
	switch {
	case reply != nil:
		if reply(f) {
			s.Forget(f.Call)
		}
	case unsolicited != nil:
		unsolicited(f)
	default:
		f.Body.Release()
	}
}

// HideStacks is for a helper of a rank, whose own stacks would tell nothing of the rank's.
func (s *Session) HideStacks() { s.hidden.Store(true) }

func (s *Session) stacks() []byte {
	if s.hidden.Load() {
		return nil
	}
	buf := make([]byte, 1<<20)
	return buf[:runtime.Stack(buf, true)]
}

func (s *Session) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.err = err
	}
}

// Done is closed when the connection has ended.
func (s *Session) Done() <-chan struct{} { return s.done }

// Err says why the session is over, or is nil.
func (s *Session) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// Send sends a frame as it is.
func (s *Session) Send(f wire.Frame) { s.link.Send(f) }

// Expect makes a number for a call. Its replies go to reply, on the session's reader, until that returns true.
func (s *Session) Expect(reply func(wire.Frame) (last bool)) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last++
	s.calls[s.last] = reply
	return s.last
}

// Forget stops expecting replies to a call.
func (s *Session) Forget(call uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.calls, call)
}

// Call sends a request and waits for its reply, whose body the caller takes over. An Error comes back as
// the error. When ctx ends, the request is cancelled.
func (s *Session) Call(ctx context.Context, request any, body *wire.Blob) (f wire.Frame, _ error) {
	replies := make(chan wire.Frame, 1)
	call := s.Expect(func(f wire.Frame) bool { replies <- f; return true })
	s.Send(wire.Frame{Message: request, Call: call, Body: body})
	defer s.Forget(call)
	select {
	case f = <-replies:
	case <-s.done:
		if len(replies) == 0 {
			return f, s.Err()
		}
		f = <-replies
	case <-ctx.Done():
		s.Send(wire.Frame{Message: proto.Cancel{}, Call: call})
		select {
		case f = <-replies:
		case <-s.done:
			return f, WithContextError(ctx, s.Err())
		case <-time.After(CancelTime):
			return f, context.Cause(ctx)
		}
	}
	if failure, failed := f.Message.(proto.Error); failed {
		return f, WithContextError(ctx, failure)
	}
	return f, nil
}

// WithContextError adds the context's error to the timeout with which a cancelled call is answered.
func WithContextError(ctx context.Context, err error) error {
	if failure, _ := errors.AsType[proto.Error](err); ctx.Err() != nil && failure.Kind == proto.KindTimeout {
		return fmt.Errorf("%w: %w", context.Cause(ctx), err)
	}
	return err
}

// Ask is Call for a request without a body, whose reply is a Reply.
func Ask[Reply any](ctx context.Context, s *Session, request any) (Reply, error) {
	f, err := s.Call(ctx, request, nil)
	reply, ok := f.Message.(Reply)
	if err == nil && !ok {
		err = fmt.Errorf("the reply to %T is %T", request, f.Message)
	}
	return reply, err
}

// Close ends the session, and waits for its reader.
func (s *Session) Close() {
	s.fail(ErrClosed)
	s.link.Close()
	<-s.done
}
