package muster

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// A driver may have this many bytes of arguments in unfinished tasks. Each task counts for at least a share of that.
const (
	queueBytes = 1 << 30
	queueTasks = 1024
)

// driver is the calls of one connection to a pool.
type driver struct {
	session *client.Session
	room    *semaphore.Weighted

	mu     sync.Mutex
	calls  map[uint64]*call
	closed error // why there are no more
}

// call is one submitted task.
type call struct {
	id      uint64
	name    string
	ranks   []int
	answers int // how many of them run it
	weight  int64
	items   *itemBuffer // nil unless it streams
	unwatch func() bool

	done    chan struct{}
	results map[int][]byte // by rank
	err     error
}

func newDriver(session *client.Session) *driver {
	d := &driver{session: session, room: semaphore.NewWeighted(queueBytes), calls: map[uint64]*call{}}
	session.Handle(d.handleUnasked)
	go func() {
		<-session.Done()
		err := publicError(session.Err())
		for _, c := range d.close(err) {
			d.fail(c, err)
		}
	}()
	return d
}

// start submits a task, unless err is set already. It takes over the bodies.
func (p *Pool) start(ctx context.Context, submit proto.Submit, bodies []*wire.Blob, err error, items *itemBuffer) *call {
	defer releaseAll(bodies)
	d := p.driver
	c := &call{name: submit.Name, ranks: p.ranks, items: items, done: make(chan struct{}), results: map[int][]byte{}}
	c.answers = len(p.ranks)
	if submit.Any {
		c.answers = 1
	}
	if items == nil { // a stream may stay open for any time, so it must not keep others out
		for _, body := range bodies {
			c.weight += body.Len()
		}
		c.weight = min(max(c.weight, queueBytes/queueTasks), queueBytes)
	}
	if err == nil && len(p.ranks) == 0 {
		err = errors.New("task " + submit.Name + " was given no ranks to run on")
	}
	if err == nil {
		err = d.room.Acquire(ctx, c.weight)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil && d.closed != nil {
		d.room.Release(c.weight)
		err = d.closed
	}
	if err != nil {
		c.err = err
		close(c.done)
		return c
	}

	id := d.session.Expect(func(f wire.Frame) bool { d.handleReply(ctx, c, f); return false })
	c.id, d.calls[id] = id, c
	submit.Ranks = p.ranks
	if len(bodies) == 1 {
		d.session.Send(wire.Frame{Message: submit, Call: id, Body: bodies[0]})
	} else {
		for _, body := range bodies {
			d.session.Send(wire.Frame{Message: proto.Stage{}, Call: id, Body: body})
		}
		d.session.Send(wire.Frame{Message: submit, Call: id})
	}
	c.unwatch = context.AfterFunc(ctx, func() {
		d.cancel(c)
		time.AfterFunc(client.CancelTime, func() { d.fail(c, context.Cause(ctx)) })
	})
	return c
}

func (d *driver) cancel(c *call) { d.session.Send(wire.Frame{Message: proto.Cancel{}, Call: c.id}) }

// readBody returns the bytes of a body and releases it, so that results which wait to be read hold no descriptors.
func readBody(body *wire.Blob) ([]byte, error) {
	defer body.Release()
	return body.Read()
}

func (d *driver) handleReply(ctx context.Context, c *call, f wire.Frame) {
	data, err := readBody(f.Body)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.calls[c.id] == nil {
		return
	}
	switch m := f.Message.(type) {
	case proto.Error:
		err = publicError(client.WithContextError(ctx, m))
	case proto.Result:
		c.results[m.Rank] = data
		if m.Error != "" {
			err = &TaskError{Rank: m.Rank, Task: c.name, Message: m.Error}
		}
	}
	if err != nil || len(c.results) == c.answers {
		d.finish(c, err)
	}
}

func (d *driver) fail(c *call, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.finish(c, err)
}

// finish ends a call, unless it has ended. The caller holds d.mu.
func (d *driver) finish(c *call, err error) {
	if d.calls[c.id] == nil {
		return
	}
	if c.items != nil && err != nil { // nobody will take the other ranks' items
		d.cancel(c)
	}
	delete(d.calls, c.id)
	d.session.Forget(c.id)
	c.unwatch()
	c.err = err
	close(c.done)
	d.room.Release(c.weight)
}

// handleUnasked takes what workers send back while a task runs.
func (d *driver) handleUnasked(f wire.Frame) {
	data, err := readBody(f.Body)
	switch m := f.Message.(type) {
	case proto.Item:
		d.mu.Lock()
		defer d.mu.Unlock()
		switch stream := d.calls[m.Task]; {
		case stream == nil || stream.items == nil:
		case err != nil:
			d.finish(stream, err)
		default:
			stream.items.push(bufferedItem{f.Call, m.Rank, data})
		}
	case proto.Blocking:
		d.mu.Lock()
		defer d.mu.Unlock()
		d.unblock(d.calls[m.Task])
	case proto.Output:
		to := os.Stdout
		if m.Stderr {
			to = os.Stderr
		}
		to.Write(data)
		d.session.Send(wire.Frame{Message: proto.OK{}, Call: f.Call})
	}
}

// close refuses further calls, and returns those that are under way.
func (d *driver) close(why error) []*call {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = cmp.Or(d.closed, why)
	return slices.Collect(maps.Values(d.calls))
}

// drain waits for the calls that are under way. It cancels streams, whose reader may be gone.
func (d *driver) drain() {
	calls := d.close(ErrClosed)
	for _, c := range calls {
		if c.items != nil {
			d.cancel(c)
		}
	}
	for _, c := range calls {
		<-c.done
	}
}
