package world

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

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
	waiter   context.Context // of the goroutine that makes the call while it waits for it, or nil
}

func (c *cancelable) Err() error {
	if c.canceled.Load() || c.waiter != nil && c.waiter.Err() != nil {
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
		for _, earlier := range after {
			if earlier != nil {
				select {
				case <-earlier.done:
				case <-ctx.Done(): // the call then fails the group, and the earlier ones with it
				}
			}
		}
		if !r.taken.Swap(true) {
			r.run()
		}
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
	reserved := func(member int) bool { return !earlier[member].Ended() }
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
	for _, earlier := range after {
		earlier.Await(ctx)
	}
}

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} { return r.done }

// Wait returns the call's error once it has ended.
func (r *Request) Wait() error {
	r.RunIfDue(context.Background())
	<-r.done
	return r.err
}

// Await reports whether the call ended before ctx did, which need not have a Done channel.
func (r *Request) Await(ctx context.Context) bool {
	const poll = 20 * time.Millisecond
	for !r.Ended() && ctx.Err() == nil {
		select {
		case <-r.done:
		case <-ctx.Done():
		case <-time.After(poll):
		}
	}
	return r.Ended()
}

// RunIfDue makes the call here, if its turn has come and its goroutine has not begun it. Handing a small call to
// another thread and back takes far longer than the call. The end of ctx then cancels it too.
func (r *Request) RunIfDue(ctx context.Context) {
	if r.taken.Load() {
		return
	}
	s := &r.key.group.World.requests
	s.mu.Lock()
	due := r.after[0].Ended() && r.after[1].Ended()
	s.mu.Unlock()
	if due && !r.taken.Swap(true) {
		r.ctx.waiter = ctx
		r.run()
	}
}

// Ended reports whether the call has ended. A nil request has.
func (r *Request) Ended() bool {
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
	g := r.key.group
	opened, err := g.Open(&r.ctx)
	switch {
	case err != nil: // the group is not there to be failed, and its other calls must not go on without this one
		g.World.requests.cancel(func(other *Request) bool { return other.key.group == g })
	case g.World.taskState() != r.task:
		text := fmt.Sprintf("the task that started this call in group %q ended before its turn", g.Name)
		err = &collective.Error{Reason: collective.Aborted, Text: text}
	default:
		err = r.call(&r.ctx, opened)
	}
	r.err, r.call, r.ctx.waiter = err, nil, nil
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

// cancel has the chosen requests give up, and returns them.
func (s *requests) cancel(choose func(*Request) bool) (chosen []*Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for r := range s.all {
		if choose(r) {
			r.ctx.canceled.Store(true)
			chosen = append(chosen, r)
		}
	}
	return chosen
}

// abandon ends every request, so that none that a task left behind can meet the calls of the next.
func (s *requests) abandon() {
	if s.count.Load() == 0 {
		return
	}
	for _, r := range s.cancel(func(*Request) bool { return true }) {
		<-r.done
	}
}
