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
	name    string
	ranks   []int
	weight  int64
	items   chan wire.Frame // of a stream; closed with done
	unwatch func() bool

	done    chan struct{}
	results []*wire.Blob // in the order of ranks
	missing int
	err     error
}

func newDriver(session *client.Session) *driver {
	d := &driver{session: session, room: semaphore.NewWeighted(queueBytes), calls: map[uint64]*call{}}
	session.Handle(d.passedOn)
	go func() {
		<-session.Done()
		err := publicError(session.Err())
		for _, id := range d.close(err) {
			d.finish(id, err)
		}
	}()
	return d
}

// start submits a task, unless err is set already. It takes over the bodies.
func (p *Pool) start(ctx context.Context, submit proto.Submit, bodies []*wire.Blob, err error, items chan wire.Frame) *call {
	defer releaseAll(bodies)
	d := p.driver
	c := &call{name: submit.Name, ranks: p.ranks, items: items, done: make(chan struct{}), missing: len(p.ranks)}
	for _, body := range bodies {
		c.weight += body.Len()
	}
	c.weight = min(max(c.weight, queueBytes/queueTasks), queueBytes)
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
		c.end(err)
		return c
	}

	c.results = make([]*wire.Blob, len(c.ranks))
	id := d.session.Expect(func(f wire.Frame) bool { d.replied(ctx, f); return false })
	d.calls[id] = c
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
		d.cancel(id)
		time.AfterFunc(client.CancelTime, func() { d.finish(id, context.Cause(ctx)) })
	})
	return c
}

func (d *driver) cancel(id uint64) { d.session.Send(wire.Frame{Message: proto.Cancel{}, Call: id}) }

func (d *driver) replied(ctx context.Context, f wire.Frame) {
	d.mu.Lock()
	c, over, err := d.calls[f.Call], true, error(nil)
	switch m := f.Message.(type) {
	case proto.Error:
		err = publicError(client.WithContextError(ctx, m))
	case proto.Result:
		if c == nil {
			f.Body.Release()
		} else if m.Error != "" {
			err = &TaskError{Rank: m.Rank, Task: c.name, Message: m.Error}
		} else if i, ours := slices.BinarySearch(c.ranks, m.Rank); ours {
			c.results[i], c.missing = f.Body, c.missing-1
			over = c.missing == 0
		}
	}
	d.mu.Unlock()
	if over {
		d.finish(f.Call, err)
	}
}

func (d *driver) finish(id uint64, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c := d.calls[id]
	if c == nil {
		return
	}
	if c.items != nil && err != nil { // nobody will take the other ranks' items
		d.cancel(id)
	}
	delete(d.calls, id)
	d.session.Forget(id)
	c.unwatch()
	c.end(err)
	d.room.Release(c.weight)
}

func (c *call) end(err error) {
	if c.err = err; err != nil {
		releaseAll(c.results)
	}
	close(c.done)
	if c.items != nil {
		close(c.items)
	}
}

// passedOn takes what workers send back while a task runs.
func (d *driver) passedOn(f wire.Frame) {
	switch m := f.Message.(type) {
	case proto.Item:
		d.mu.Lock()
		defer d.mu.Unlock()
		if c := d.calls[m.Task]; c != nil && c.items != nil {
			c.items <- f
			return
		}
	case proto.Output:
		text, _ := f.Body.Read()
		to := os.Stdout
		if m.Stderr {
			to = os.Stderr
		}
		to.Write(text)
		d.session.Send(wire.Frame{Message: proto.OK{}, Call: f.Call})
	}
	f.Body.Release()
}

// close refuses further calls, and returns those that are under way.
func (d *driver) close(why error) []uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = cmp.Or(d.closed, why)
	return slices.Collect(maps.Keys(d.calls))
}

// drain waits for the calls that are under way. It cancels streams, whose reader may be gone.
func (d *driver) drain() {
	var waits []<-chan struct{}
	d.close(ErrClosed)
	d.mu.Lock()
	for id, c := range d.calls {
		if waits = append(waits, c.done); c.items != nil {
			d.cancel(id)
		}
	}
	d.mu.Unlock()
	for _, done := range waits {
		<-done
	}
}
