package muster

import (
	"context"
	"slices"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/reduce"
	"github.com/muster/muster/internal/collective/world"
)

// Request is a call that has been started, and that goes on in the background. Until it has ended, its buffers must
// not be written, nor those that it fills be read, and its context must stay alive.
//
// A group's collectives run one at a time, in the order in which they were started, and a blocking one takes its place
// in that order. So do the messages with one peer, direction and tag. A started call matches a blocking one on another
// member. In a pool, a request that outlasts its task fails.
type Request struct {
	request *world.Request
	group   *Group
}

// Wait returns when the call has ended, with the error that the blocking call would have given. It may be called again,
// and from any goroutine.
func (r *Request) Wait() error { return r.group.explain(r.request.Wait()) }

// Done returns a channel that is closed when the call has ended.
func (r *Request) Done() <-chan struct{} { return r.request.Done() }

func (g *Group) start(ctx context.Context, queue world.Queue, call func(context.Context, *collective.Group) error) *Request {
	if g.ref.released.Load() {
		return &Request{world.Failed(ErrClosed), g}
	}
	return &Request{g.group.Start(ctx, queue, call), g}
}

// StartBarrier starts a [Group.Barrier].
func (g *Group) StartBarrier(ctx context.Context) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error { return c.Barrier(ctx) })
}

// StartAllReduce starts an [AllReduce].
func StartAllReduce[T Element](ctx context.Context, g *Group, data []T, op Op) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.AllReduce(ctx, bytesOf(data), typeOf[T](), reduce.Op(op))
	})
}

// StartReduce starts a [Reduce].
func StartReduce[T Element](ctx context.Context, g *Group, data []T, op Op, root int) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.Reduce(ctx, bytesOf(data), typeOf[T](), reduce.Op(op), root)
	})
}

// StartBroadcast starts a [Broadcast].
func StartBroadcast[T Element](ctx context.Context, g *Group, data []T, root int) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.Broadcast(ctx, bytesOf(data), typeOf[T](), root)
	})
}

// StartAllGather starts an [AllGather].
func StartAllGather[T Element](ctx context.Context, g *Group, dst, src []T) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.AllGather(ctx, bytesOf(dst), bytesOf(src), typeOf[T]())
	})
}

// StartGather starts a [Gather].
func StartGather[T Element](ctx context.Context, g *Group, dst, src []T, root int) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.Gather(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), root)
	})
}

// StartScatter starts a [Scatter].
func StartScatter[T Element](ctx context.Context, g *Group, dst, src []T, root int) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.Scatter(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), root)
	})
}

// StartReduceScatter starts a [ReduceScatter].
func StartReduceScatter[T Element](ctx context.Context, g *Group, dst, src []T, op Op) *Request {
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.ReduceScatter(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), reduce.Op(op))
	})
}

// StartAllToAll starts an [AllToAll].
func StartAllToAll[T Element](ctx context.Context, g *Group, dst, src []T) *Request {
	return StartAllToAllUneven(ctx, g, dst, src, nil, nil)
}

// StartAllToAllUneven starts an [AllToAllUneven].
func StartAllToAllUneven[T Element](ctx context.Context, g *Group, dst, src []T, dstCounts, srcCounts []int) *Request {
	dstCounts, srcCounts = slices.Clone(dstCounts), slices.Clone(srcCounts)
	return g.start(ctx, world.Collectives, func(ctx context.Context, c *collective.Group) error {
		return c.AllToAll(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), dstCounts, srcCounts)
	})
}

// StartSend starts a [Send].
func StartSend[T Element](ctx context.Context, g *Group, data []T, to, tag int) *Request {
	return g.start(ctx, world.Sends(to, int64(tag)), func(ctx context.Context, c *collective.Group) error {
		return c.Send(ctx, bytesOf(data), typeOf[T](), to, int64(tag))
	})
}

// StartRecv starts a [Recv].
func StartRecv[T Element](ctx context.Context, g *Group, data []T, from, tag int) *Request {
	return g.start(ctx, world.Receives(from, int64(tag)), func(ctx context.Context, c *collective.Group) error {
		return c.Recv(ctx, bytesOf(data), typeOf[T](), from, int64(tag))
	})
}
