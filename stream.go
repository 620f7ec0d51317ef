package muster

import (
	"context"
	"fmt"
	"iter"
	"sync"
	"time"

	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// StreamTask is a task that sends its caller any number of values. [RegisterStream] makes one.
type StreamTask[In, Out any] struct{ name string }

// Item is one value of a stream.
type Item[Out any] struct {
	_     struct{} // literals must name their fields, so that more can be added
	Rank  int
	Value Out
}

// RegisterStream is [Register] for a task that streams. yield waits while the caller is behind, and fails when the
// caller has stopped listening.
func RegisterStream[In, Out any](name string, f func(ctx context.Context, g *Group, arg In, yield func(Out) error) error) *StreamTask[In, Out] {
	register(name, func(ctx context.Context, g *Group, arg In, emit func(*wire.Blob) error) (*wire.Blob, error) {
		var yielding sync.Mutex // the driver has room for one item of each rank
		return nil, f(ctx, g, arg, func(value Out) error {
			yielding.Lock()
			defer yielding.Unlock()
			body, err := encode(nil, value)
			if err != nil {
				return fmt.Errorf("encoding an item: %w", err)
			}
			return emit(body)
		})
	})
	return &StreamTask[In, Out]{name}
}

// Stream runs the task on each of the pool's ranks, and yields their items as they come. An error is the last thing
// yielded. Leaving the loop early cancels the task.
//
// A rank waits while the loop is behind, unless other work waits for that rank. Its items are then buffered, up to a
// limit past which that work fails.
func (t *StreamTask[In, Out]) Stream(ctx context.Context, pool *Pool, arg In) iter.Seq2[Item[Out], error] {
	return func(yield func(Item[Out], error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		items := &itemBuffer{unacknowledged: map[uint64]bool{}, arrived: make(chan struct{}, 1)}
		bodies, err := encodeArgs(t.name, arg)
		c := pool.start(ctx, proto.Submit{Name: t.name}, bodies, err, items)
		defer pool.fail(c, context.Canceled) // at once, so that nothing is buffered for a loop that was left
		for item, ok := pool.nextItem(c); ok; item, ok = pool.nextItem(c) {
			value, err := decode[Out](item.data)
			if !yield(Item[Out]{Rank: item.rank, Value: value}, err) || err != nil {
				return
			}
		}
		if c.err != nil {
			yield(Item[Out]{}, c.err)
		}
	}
}

const (
	// A stream's buffer is full when it has this many items for each rank, or this many bytes in all.
	bufferItems, bufferBytes = 1024, 256 << 20
	// A stream with a full buffer fails the work behind it once it has not been read for this long.
	unreadTime = time.Second
)

// itemBuffer holds the unread items of a stream. A rank sends its next when the last has been acknowledged. The
// driver's mutex guards it.
type itemBuffer struct {
	queue          []bufferedItem
	bytes          int
	unacknowledged map[uint64]bool // by number
	arrived        chan struct{}
	lastRead       time.Time
	rechecking     bool
}

type bufferedItem struct {
	number uint64
	rank   int
	data   []byte
}

func (b *itemBuffer) push(item bufferedItem) {
	if b.lastRead.IsZero() {
		b.lastRead = time.Now()
	}
	b.queue, b.bytes = append(b.queue, item), b.bytes+len(item.data)
	b.unacknowledged[item.number] = true
	select {
	case b.arrived <- struct{}{}:
	default:
	}
}

// nextItem waits for an item of a stream, and reports false at its end.
func (d *driver) nextItem(stream *call) (bufferedItem, bool) {
	for {
		if item, ok := d.popItem(stream.items); ok {
			return item, true
		}
		select {
		case <-stream.items.arrived:
		case <-stream.done:
			return d.popItem(stream.items)
		}
	}
}

func (d *driver) popItem(b *itemBuffer) (item bufferedItem, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(b.queue) == 0 {
		return item, false
	}
	item, b.queue[0] = b.queue[0], bufferedItem{}
	b.queue, b.bytes, b.lastRead = b.queue[1:], b.bytes-len(item.data), time.Now()
	d.acknowledge(b, item.number)
	return item, true
}

func (d *driver) acknowledge(b *itemBuffer, number uint64) {
	if b.unacknowledged[number] {
		delete(b.unacknowledged, number)
		d.session.Send(wire.Frame{Message: proto.OK{}, Call: number})
	}
}

// unblock buffers a stream's items, as work waits behind it, or has that work fail. The caller holds d.mu.
func (d *driver) unblock(stream *call) {
	if stream == nil || stream.items == nil {
		return
	}
	b := stream.items
	switch unread := time.Since(b.lastRead); {
	case len(b.queue) < bufferItems*len(stream.ranks) && b.bytes < bufferBytes:
		for number := range b.unacknowledged {
			d.acknowledge(b, number)
		}
	case unread >= unreadTime:
		d.session.Send(wire.Frame{Message: proto.BufferFull{Task: stream.id}})
	case !b.rechecking:
		b.rechecking = true
		time.AfterFunc(unreadTime-unread, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			b.rechecking = false
			d.unblock(d.calls[stream.id])
		})
	}
}
