package world

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/reduce"
)

// A request is a blocking call that a goroutine makes when the calls before it in its queue have ended. So it advances
// while its caller computes, and blocking calls pay for requests only by reading a counter.

// A Queue names those of a group's calls that must keep their order.
type Queue struct {
	kind queueKind
	peer int
	tag  int64
}

type queueKind uint8

const (
	collectives queueKind = iota
	sends
	receives
	receivesFromAny
)

// Collectives is the queue of all of a group's collectives.
var Collectives = Queue{}

// Sends is the queue of the messages to one member with one tag.
func Sends(to int, tag int64) Queue { return Queue{sends, to, tag} }

// Receives is the queue of the messages from one member with one tag.
func Receives(from int, tag int64) Queue { return Queue{receives, from, tag} }

// maxQueues bounds the queues in use, since the first call of each holds a thread while it waits, and Go's runtime
// aborts the process at 10,000 threads.
const maxQueues = 4096

type queueKey struct {
	group *Group
	Queue
}

// requests holds those of a world's requests that have not ended.
type requests struct {
	count atomic.Int64

	mu   sync.Mutex
	all  map[*Request]struct{}
	last map[queueKey]*Request
}

// A Request is a call that has been started.
type Request struct {
	key   queueKey
	ctx   cancelable
	call  func(context.Context, *collective.Group) error
	task  taskState
	after [2]*Request // what must end first, or nil; guarded by the requests' lock

	taken atomic.Bool // by the goroutine that makes the call
	done  chan struct{}
	err   error
}

// cancelable stands in for context.WithCancel, which would miss the end of a context that has no Done channel.
type cancelable struct {
	context.Context
	canceled atomic.Bool
}

func (c *cancelable) Err() error {
	if c.canceled.Load() {
		return context.Canceled
	}
	return c.Context.Err()
}

type taskState struct {
	number uint64
	over   bool
}

func (w *World) taskState() taskState {
	w.mu.Lock()
	defer w.mu.Unlock()
	return taskState{w.task, w.taskOver}
}

// Start has call made in the background, after the calls that were started before it in this queue.
func (g *Group) Start(ctx context.Context, q Queue, call func(context.Context, *collective.Group) error) *Request {
	r := &Request{key: queueKey{g, q}, call: call, task: g.World.taskState(), done: make(chan struct{})}
	r.ctx.Context = ctx
	after, err := g.World.requests.add(r)
	if err != nil {
		return Failed(err)
	}
	go func() {
		waitFor(ctx, after)
		r.run()
	}()
	return r
}

// Failed returns a request that has ended with this error.
func Failed(err error) *Request {
	r := &Request{done: make(chan struct{}), err: err}
	r.taken.Store(true)
	close(r.done)
	return r
}

// StartRecvAny starts a receive from any member, and stores that member in from. As in MPI, a message goes to the
// receive that was started first among those that fit it.
func (g *Group) StartRecvAny(ctx context.Context, data []byte, t reduce.Type, tag int64, from *int) *Request {
	earlier := g.World.requests.receivesWith(g, tag)
	reserved := func(member int) bool { return !earlier[member].ended() }
	return g.Start(ctx, Queue{kind: receivesFromAny, tag: tag}, func(ctx context.Context, c *collective.Group) (err error) {
		*from, err = c.RecvAny(ctx, data, t, tag, reserved)
		return err
	})
}

// Drain waits for the requests that a blocking call in this queue must follow. It also returns when ctx ends, since
// that call then fails the group, and those requests with it.
func (g *Group) Drain(ctx context.Context, q Queue) {
	if g.World.requests.count.Load() > 0 {
		g.drain(ctx, q)
	}
}

func (g *Group) drain(ctx context.Context, q Queue) {
	s := &g.World.requests
	s.mu.Lock()
	after := s.before(queueKey{g, q})
	s.mu.Unlock()
	waitFor(ctx, after)
}

func waitFor(ctx context.Context, requests [2]*Request) {
	for _, r := range requests {
		if r != nil {
			select {
			case <-r.done:
			case <-ctx.Done():
			}
		}
	}
}

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} { return r.done }

// Wait returns the call's error once it has ended.
func (r *Request) Wait() error {
	r.RunIfDue()
	<-r.done
	return r.err
}

// RunIfDue makes the call here, if its turn has come and its goroutine has not begun it. Handing a small call to
// another thread and back takes far longer than the call.
func (r *Request) RunIfDue() {
	if r.taken.Load() {
		return
	}
	s := &r.key.group.World.requests
	s.mu.Lock()
	due := r.after[0].ended() && r.after[1].ended()
	s.mu.Unlock()
	if due {
		r.run()
	}
}

// Cancel has the call give up, as if its context had been cancelled.
func (r *Request) Cancel() { r.ctx.canceled.Store(true) }

func (r *Request) ended() bool {
	if r == nil {
		return true
	}
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

func (r *Request) run() {
	if r.taken.Swap(true) {
		return
	}
	g := r.key.group
	opened, err := g.Open(&r.ctx)
	switch {
	case err != nil:
	case g.World.taskState() != r.task:
		text := fmt.Sprintf("the task that started this call in group %q ended before its turn", g.Name)
		err = &collective.Error{Reason: collective.Aborted, Text: text}
	default:
		err = r.call(&r.ctx, opened)
	}
	r.err, r.call = err, nil
	g.World.requests.remove(r)
	close(r.done)
}

// before returns what a new call in this queue must follow. A Recv follows a receive from any member, which cannot
// hold it up for long: the message that it waits for would end that one.
func (s *requests) before(key queueKey) (after [2]*Request) {
	after[0] = s.last[key]
	if key.kind == receives {
		after[1] = s.last[queueKey{key.group, Queue{kind: receivesFromAny, tag: key.tag}}]
	}
	return after
}

func (s *requests) add(r *Request) (after [2]*Request, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all == nil {
		s.all, s.last = map[*Request]struct{}{}, map[queueKey]*Request{}
	}
	r.after = s.before(r.key)
	if r.after[0] == nil && len(s.last) >= maxQueues {
		return after, fmt.Errorf("group %q: %d calls that differ in group, peer or tag are in progress already, "+
			"which is the limit: wait for some before starting more", r.key.group.Name, maxQueues)
	}
	s.all[r], s.last[r.key] = struct{}{}, r
	s.count.Add(1)
	return r.after, nil
}

func (s *requests) remove(r *Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.all, r)
	if s.last[r.key] == r {
		delete(s.last, r.key)
	}
	r.after = [2]*Request{} // or the latest request would keep all earlier ones alive
	s.count.Add(-1)
}

// receivesWith returns, by member, the latest Recv with this tag.
func (s *requests) receivesWith(g *Group, tag int64) map[int]*Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := map[int]*Request{}
	for key, r := range s.last {
		if key.group == g && key.kind == receives && key.tag == tag {
			found[key.peer] = r
		}
	}
	return found
}

// abandon ends every request, so that none that a task left behind can meet the calls of the next.
func (s *requests) abandon() {
	if s.count.Load() == 0 {
		return
	}
	s.mu.Lock()
	left := slices.Collect(maps.Keys(s.all))
	s.mu.Unlock()
	for _, r := range left {
		r.Cancel()
	}
	for _, r := range left {
		<-r.done
	}
}
