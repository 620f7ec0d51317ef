package collective

import "github.com/muster/muster/internal/collective/reduce"

// This file chooses the algorithm for AllReduce, Reduce and ReduceScatter, and keeps averages from overflowing.

// reduction leaves this rank's part of the result in dst, which is nil if it has none.
func (c *call) reduction(dst, src []byte) *Error {
	if c.op != reduce.Average || len(src) == 0 || len(c.group.ranks) == 1 {
		return c.combine(dst, src)
	}
	// A wide sum takes several times as long, and floats seldom need one.
	if c.element.Float() {
		needed, err := c.onAnyRank(reduce.MayOverflow(c.element, src, len(c.group.ranks)))
		if err != nil {
			return err
		}
		if !needed {
			return c.combine(dst, src)
		}
	}
	return c.wideAverage(dst, src)
}

// combine is reduction with c.op applied to c.element, whether or not that overflows.
func (c *call) combine(dst, src []byte) *Error {
	g, root := c.group, int(c.header.Root)
	switch verb, flat := c.header.Verb, g.layout.hosts == nil; {
	case verb == allReduce:
		return c.allReduce(src)
	case verb == reduceToRoot && flat:
		return c.reduce(g.layout.all, dst, src, root, len(g.ranks))
	case verb == reduceToRoot:
		return c.reduceAcrossHosts(src, root)
	case flat:
		for i := range g.ranks {
			g.out[i] = piece(src, i, len(dst))
		}
		return c.reduceScatter(g.layout.all, dst, len(g.ranks))
	}
	return c.reduceScatterAcrossHosts(dst, src)
}

func (c *call) allReduce(data []byte) *Error {
	g := c.group
	switch {
	case g.layout.hosts != nil:
		return c.allReduceAcrossHosts(data)
	case len(data) == 0:
		return c.barrier(g.layout.all)
	}
	return c.reduce(g.layout.all, data, data, everyRank, len(g.ranks))
}

// onAnyRank reports whether any member passed true.
func (c *call) onAnyRank(here bool) (bool, *Error) {
	flag := grow(&c.group.narrow, 1)
	flag[0] = 0
	if here {
		flag[0] = 1
	}
	element, op := c.element, c.op
	c.element, c.op = reduce.Uint8, reduce.Max
	err := c.allReduce(flag)
	c.element, c.op = element, op
	return flag[0] != 0, err
}

// wideAverage sums in a wider type. It takes a stretch of each block at a time, so that its buffers are bounded.
func (c *call) wideAverage(dst, src []byte) *Error {
	g, element := c.group, c.element
	wideElement, growth := element.Wide()
	blocks, own := 1, 0
	if c.header.Verb == reduceScatter {
		blocks, own = len(g.ranks), g.me
	}
	inPlace := func(data []byte, t reduce.Type, op reduce.Op) (result []byte, _ *Error) {
		if len(dst) > 0 {
			result = piece(data, own, len(data)/blocks)
		}
		c.element, c.op = t, op
		return result, c.combine(result, data)
	}
	blockSize, stretch := len(src)/blocks, share(segment/growth, blocks)
	for s := range pieces(blockSize, stretch) {
		size := min(stretch, blockSize-s*stretch)
		narrow, wide := grow(&g.narrow, blocks*size), grow(&g.wide, blocks*size*growth)
		for b := range blocks {
			copy(piece(narrow, b, size), src[b*blockSize+s*stretch:])
		}
		reduce.Widen(element, wide, narrow, len(g.ranks))
		sums, err := inPlace(wide, wideElement, reduce.Sum)
		var averages []byte
		if err == nil && element.Float() {
			averages, err = inPlace(narrow, element, reduce.Average)
		}
		if err != nil {
			return err
		}
		result := piece(dst, s, stretch)
		copy(result, averages)
		reduce.Narrow(element, result, sums, len(g.ranks))
	}
	return nil
}
