package muster

import (
	"context"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/reduce"
	"github.com/muster/muster/internal/collective/world"
)

// AllReduce replaces data with the reduction of every member's data. All get the same bits, run after run.
func AllReduce[T Element](ctx context.Context, g *Group, data []T, op Op) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.AllReduce(ctx, bytesOf(data), typeOf[T](), reduce.Op(op))
	})
}

// Reduce replaces root's data with the reduction of every member's. The others' data is only read.
func Reduce[T Element](ctx context.Context, g *Group, data []T, op Op, root int) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.Reduce(ctx, bytesOf(data), typeOf[T](), reduce.Op(op), root)
	})
}

// Broadcast replaces every member's data with root's.
func Broadcast[T Element](ctx context.Context, g *Group, data []T, root int) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.Broadcast(ctx, bytesOf(data), typeOf[T](), root)
	})
}

// AllGather fills dst with every member's src, in rank order. src may lie within dst.
func AllGather[T Element](ctx context.Context, g *Group, dst, src []T) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.AllGather(ctx, bytesOf(dst), bytesOf(src), typeOf[T]())
	})
}

// Gather fills root's dst with every member's src, in rank order. The others' dst is ignored.
func Gather[T Element](ctx context.Context, g *Group, dst, src []T, root int) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.Gather(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), root)
	})
}

// Scatter fills each member's dst with its block of root's src. The others' src is ignored.
func Scatter[T Element](ctx context.Context, g *Group, dst, src []T, root int) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.Scatter(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), root)
	})
}

// ReduceScatter fills each member's dst with its block of the reduction of every member's src. dst may be this
// member's own block of src.
func ReduceScatter[T Element](ctx context.Context, g *Group, dst, src []T, op Op) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.ReduceScatter(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), reduce.Op(op))
	})
}

// AllToAll sends the i-th of src's equal blocks to rank i, and fills the i-th block of dst from rank i. dst and src
// must not overlap.
func AllToAll[T Element](ctx context.Context, g *Group, dst, src []T) error {
	return AllToAllUneven(ctx, g, dst, src, nil, nil)
}

// AllToAllUneven is [AllToAll] for blocks that differ in length: the counts give their numbers of elements.
func AllToAllUneven[T Element](ctx context.Context, g *Group, dst, src []T, dstCounts, srcCounts []int) error {
	return g.do(ctx, func(c *collective.Group) error {
		return c.AllToAll(ctx, bytesOf(dst), bytesOf(src), typeOf[T](), dstCounts, srcCounts)
	})
}

// Send sends data to a member, which must [Recv] it with the same tag, type and length. Messages with one tag arrive
// in order. Send returns when data may be reused, which for a large message is not before its Recv has begun: two ranks
// that swap large messages must use [StartSend], or Send and Recv in opposite orders.
func Send[T Element](ctx context.Context, g *Group, data []T, to, tag int) error {
	return g.doIn(ctx, world.Sends(to, int64(tag)), func(c *collective.Group) error {
		return c.Send(ctx, bytesOf(data), typeOf[T](), to, int64(tag))
	})
}

// Recv fills data with the next message that a member sends with this tag.
func Recv[T Element](ctx context.Context, g *Group, data []T, from, tag int) error {
	return g.doIn(ctx, world.Receives(from, int64(tag)), func(c *collective.Group) error {
		return c.Recv(ctx, bytesOf(data), typeOf[T](), from, int64(tag))
	})
}

// RecvAny fills data with the next message that any member sends with this tag, and returns that member. Members may
// leave while it waits: it fails when none is left that could send.
func RecvAny[T Element](ctx context.Context, g *Group, data []T, tag int) (from int, err error) {
	if g.ref.released.Load() {
		return -1, ErrClosed
	}
	if err := g.group.StartRecvAny(ctx, bytesOf(data), typeOf[T](), int64(tag), &from).Wait(); err != nil {
		return -1, g.explain(err)
	}
	return from, nil
}
