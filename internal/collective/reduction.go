package collective

import "github.com/muster/muster/internal/collective/reduce"

// This file chooses the algorithm for AllReduce, Reduce and ReduceScatter, and keeps averages from overflowing.

// reduction leaves this rank's part of the result in dst, which is nil if it has none.
func (c *call) reduction(dst, src []byte) *Error {
	if c.op != reduce.Average || len(src) == 0 || len(c.group.ranks) == 1 {
		return c.combine(dst, src)
	}
	if c.header.Verb == allReduce && c.element.Float() && len(src) <= cheapToKeep {
		if done, err := c.tryPlainAverage(src); done || err != nil {
			return err
		}
	}
	blocks, _ := c.blocks()
	blockSize := len(src) / blocks
	stretch := blockSize
	if l := c.group.layout; l.hosts == nil && l.oneHost {
		// Agreeing costs little here, and a stretch that has been searched is still in the cache when it is sent.
		const cached = 512 << 10
		stretch = share(max(cached, len(l.all.links)*l.all.chunk), blocks)
	}
	for from := 0; from < blockSize; from += stretch {
		if err := c.average(dst, src, from, min(from+stretch, blockSize)); err != nil {
			return err
		}
	}
	return nil
}

// cheapToKeep is the most bytes that are copied sooner than ranks agree on anything.
const cheapToKeep = 16 << 10

// tryPlainAverage restores data and reports false if the sum may have overflowed. All ranks get the same result, so
// they agree on that without a round of frames.
func (c *call) tryPlainAverage(data []byte) (bool, *Error) {
	kept := grow(&c.group.narrow, len(data))
	copy(kept, data)
	if err := c.allReduce(data); err != nil || !reduce.MayOverflow(c.element, data, 1) {
		return true, err
	}
	copy(data, kept)
	return false, nil
}

// blocks returns how many blocks the input has, and which of them gives this rank's result.
func (c *call) blocks() (count, own int) {
	if c.header.Verb == reduceScatter {
		return len(c.group.ranks), c.group.me
	}
	return 1, 0
}

// between is data[from:to], or nil for a rank that has no data.
func between(data []byte, from, to int) []byte {
	if len(data) == 0 {
		return nil
	}
	return data[from:to]
}

// average takes a stretch of each block. A wide sum takes several times as long as a plain one, and floats seldom need it.
func (c *call) average(dst, src []byte, from, to int) *Error {
	g := c.group
	blocks, _ := c.blocks()
	stretchOf := func(block int) []byte { return piece(src, block, len(src)/blocks)[from:to] }
	wide := true
	if c.element.Float() {
		large := false
		for b := 0; b < blocks && !large; b++ {
			large = reduce.MayOverflow(c.element, stretchOf(b), len(g.ranks))
		}
		var err *Error
		if wide, err = c.onAnyRank(large); err != nil {
			return err
		}
	}
	switch {
	case wide:
		return c.wideAverage(dst, src, from, to)
	case blocks == 1:
		return c.combine(between(dst, from, to), src[from:to])
	case g.layout.hosts != nil: // the stretch is the whole
		return c.combine(dst, src)
	}
	for b := range blocks {
		g.out[b] = stretchOf(b)
	}
	return c.reduceScatter(g.layout.all, dst[from:to], blocks)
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

// wideAverage sums in a wider type. It takes a part of the stretch at a time, so that its buffers are bounded.
func (c *call) wideAverage(dst, src []byte, from, to int) *Error {
	g, element := c.group, c.element
	wideElement, growth := element.Wide()
	blocks, own := c.blocks()
	defer func() { c.element, c.op = element, reduce.Average }()
	inPlace := func(data []byte, t reduce.Type, op reduce.Op) (result []byte, _ *Error) {
		if len(dst) > 0 {
			result = piece(data, own, len(data)/blocks)
		}
		c.element, c.op = t, op
		return result, c.combine(result, data)
	}
	blockSize, stretch := len(src)/blocks, share(segment/growth, blocks)
	for ; from < to; from += stretch {
		size := min(stretch, to-from)
		narrow, wide := grow(&g.narrow, blocks*size), grow(&g.wide, blocks*size*growth)
		for b := range blocks {
			copy(piece(narrow, b, size), src[b*blockSize+from:])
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
		result := between(dst, from, from+size)
		copy(result, averages)
		reduce.Narrow(element, result, sums, len(g.ranks))
	}
	return nil
}
