package collective

import (
	"context"
	"unsafe"

	"github.com/muster/muster/internal/collective/reduce"
)

// Barrier returns once every rank has called it.
func (g *Group) Barrier(ctx context.Context) error {
	var c call
	err := c.begin(ctx, g, &arguments{verb: barrier})
	if err == nil {
		err = c.connect()
	}
	if err == nil {
		err = c.allReduce(nil)
	}
	return c.end(err)
}

// AllReduce replaces data with the reduction of every rank's data. Every rank gets the same bits.
func (g *Group) AllReduce(ctx context.Context, data []byte, t reduce.Type, op reduce.Op) error {
	var c call
	err := c.begin(ctx, g, &arguments{verb: allReduce, bytes: len(data), t: t, op: op})
	if err == nil {
		err = c.connect()
	}
	if err == nil {
		err = c.reduction(data, data)
	}
	return c.end(err)
}

// run carries out a collective: check, if there is one, before any other rank is waited for, and then body.
func (c *call) run(ctx context.Context, g *Group, a *arguments, check, body func() *Error) error {
	err := c.begin(ctx, g, a)
	if err == nil && check != nil {
		err = check()
	}
	if err == nil {
		err = c.connect()
	}
	if err == nil {
		err = c.matchCalls()
	}
	if err == nil {
		err = body()
	}
	return c.end(err)
}

// Reduce replaces root's data with the reduction of every rank's. The others' data is only read.
func (g *Group) Reduce(ctx context.Context, data []byte, t reduce.Type, op reduce.Op, root int) error {
	var c call
	return c.run(ctx, g, &arguments{verb: reduceToRoot, bytes: len(data), t: t, op: op, root: root}, nil, func() *Error {
		if g.me != root {
			return c.reduction(nil, data)
		}
		return c.reduction(data, data)
	})
}

// Broadcast replaces every rank's data with root's.
func (g *Group) Broadcast(ctx context.Context, data []byte, t reduce.Type, root int) error {
	var c call
	return c.run(ctx, g, &arguments{verb: broadcast, bytes: len(data), t: t, root: root}, nil, func() *Error {
		if g.layout.hosts != nil {
			return c.broadcastAcrossHosts(data, root)
		}
		return c.broadcast(g.layout.all, data, root)
	})
}

// AllGather fills dst with every rank's src, in rank order. src may lie within dst.
func (g *Group) AllGather(ctx context.Context, dst, src []byte, t reduce.Type) error {
	var c call
	check := func() *Error { return c.checkBlocks(dst, src) }
	return c.run(ctx, g, &arguments{verb: allGather, bytes: len(src), t: t}, check, func() *Error {
		own := src
		if g.layout.hosts != nil || overlap(dst, src) {
			own = piece(dst, g.me, len(src))
			copy(own, src)
		}
		if g.layout.hosts != nil {
			return c.allGatherAcrossHosts(dst, len(src))
		}
		for i := range g.ranks {
			g.out[i], g.in[i] = own, piece(dst, i, len(src))
		}
		return c.exchange(g.layout.all, allPairs)
	})
}

// Gather fills root's dst with every rank's src, in rank order. The others' dst is ignored. src may lie within dst.
func (g *Group) Gather(ctx context.Context, dst, src []byte, t reduce.Type, root int) error {
	var c call
	check := func() *Error { return c.checkBlocksAt(root, dst, src) }
	return c.run(ctx, g, &arguments{verb: gather, bytes: len(src), t: t, root: root}, check, func() *Error {
		g.out[root] = src
		if g.me == root {
			for i := range g.ranks {
				g.in[i] = piece(dst, i, len(src))
			}
			copy(g.in[root], src) // first, since it may lie in another rank's block
			g.out[root] = nil
		}
		return c.exchange(g.layout.all, g.layout.pairing())
	})
}

// Scatter fills each rank's dst with its block of root's src. The others' src is ignored. dst may lie within src.
func (g *Group) Scatter(ctx context.Context, dst, src []byte, t reduce.Type, root int) error {
	var c call
	check := func() *Error { return c.checkBlocksAt(root, src, dst) }
	return c.run(ctx, g, &arguments{verb: scatter, bytes: len(dst), t: t, root: root}, check, func() *Error {
		g.in[root] = dst
		if g.me == root {
			for i := range g.ranks {
				g.out[i] = piece(src, i, len(dst))
			}
			g.in[root] = nil // it comes last, since it may lie in another rank's block
		}
		err := c.exchange(g.layout.all, g.layout.pairing())
		if err == nil && g.me == root {
			copy(dst, piece(src, root, len(dst)))
		}
		return err
	})
}

// ReduceScatter fills each rank's dst with its block of the reduction of every rank's src. dst may be this rank's own
// block of src.
func (g *Group) ReduceScatter(ctx context.Context, dst, src []byte, t reduce.Type, op reduce.Op) error {
	var c call
	check := func() *Error {
		err := c.checkBlocks(src, dst)
		if err == nil && overlap(dst, src) && &dst[0] != &src[g.me*len(dst)] {
			return c.invalid("the result overlaps the input, and is not this rank's block of it")
		}
		return err
	}
	a := &arguments{verb: reduceScatter, bytes: len(dst), t: t, op: op}
	return c.run(ctx, g, a, check, func() *Error { return c.reduction(dst, src) })
}

// AllToAll sends the i-th block of src to rank i, and fills the i-th block of dst from rank i. The counts give each
// block's number of elements; nil means equal blocks. dst and src must not overlap.
func (g *Group) AllToAll(ctx context.Context, dst, src []byte, t reduce.Type, dstCounts, srcCounts []int) error {
	var c call
	check := func() *Error {
		if overlap(dst, src) {
			return c.invalid("the result overlaps the input")
		}
		if err := c.checkCounts(dst, dstCounts); err != nil {
			return err
		}
		if err := c.checkCounts(src, srcCounts); err != nil {
			return err
		}
		if in, out := c.blockSize(dst, dstCounts, g.me), c.blockSize(src, srcCounts, g.me); in != out {
			return c.invalid("it sends itself %d elements but expects %d", out/t.Size(), in/t.Size())
		}
		return nil
	}
	return c.run(ctx, g, &arguments{verb: allToAll, t: t}, check, func() *Error {
		for i, in, out := 0, dst, src; i < len(g.ranks); i++ {
			g.in[i], g.out[i] = in[:c.blockSize(dst, dstCounts, i)], out[:c.blockSize(src, srcCounts, i)]
			in, out = in[len(g.in[i]):], out[len(g.out[i]):]
		}
		return c.exchange(g.layout.all, allPairs)
	})
}

func (c *call) blockSize(data []byte, counts []int, i int) int {
	if counts == nil {
		return len(data) / c.group.Size()
	}
	return counts[i] * reduce.Type(c.header.Type).Size()
}

func (c *call) checkCounts(data []byte, counts []int) *Error {
	t, n := reduce.Type(c.header.Type), c.group.Size()
	if counts == nil {
		if len(data)%(n*t.Size()) != 0 {
			return c.invalid("%d bytes do not make %d equal blocks of %v", len(data), n, t)
		}
		return nil
	}
	if len(counts) != n {
		return c.invalid("there are %d counts for %d ranks", len(counts), n)
	}
	total := 0
	for _, count := range counts {
		if count < 0 || count > len(data) {
			return c.invalid("a block of %d %v cannot be in a buffer of %d bytes", count, t, len(data))
		}
		total += count
	}
	if total*t.Size() != len(data) {
		return c.invalid("the counts come to %d %v, but the buffer has %d bytes", total, t, len(data))
	}
	return nil
}

func (c *call) checkBlocks(all, one []byte) *Error {
	if n := c.group.Size(); len(all) != n*len(one) {
		return c.invalid("%d blocks of %d bytes need a buffer of %d, not %d", n, len(one), n*len(one), len(all))
	}
	return nil
}

func (c *call) checkBlocksAt(root int, all, one []byte) *Error {
	if c.group.me != root {
		return nil
	}
	return c.checkBlocks(all, one)
}

func overlap(a, b []byte) bool {
	if len(a) == 0 || len(b) == 0 {
		return false
	}
	x, y := uintptr(unsafe.Pointer(&a[0])), uintptr(unsafe.Pointer(&b[0]))
	return x < y+uintptr(len(b)) && y < x+uintptr(len(a))
}
