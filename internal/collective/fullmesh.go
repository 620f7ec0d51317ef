package collective

import (
	"unsafe"

	"github.com/muster/muster/internal/collective/cache"
	"github.com/muster/muster/internal/collective/reduce"
)

// This file has the algorithms within one full mesh. Those that can be the first step of a call begin with a frame
// from every rank to every other, empty if need be. All work in rounds, so that no rank gets far ahead.

// everyRank, as a root, gives the result to the whole full mesh.
const everyRank = -1

// pairing says whether an exchange involves the pairs of ranks that have no data for each other.
type pairing uint8

const (
	allPairs pairing = iota
	pairsWithData
)

// piece is the i-th stretch of size bytes in data: short at the end, and empty beyond it.
func piece(data []byte, i, size int) []byte {
	return data[min(i*size, len(data)):min((i+1)*size, len(data))]
}

func pieces(bytes, size int) int { return (bytes + size - 1) / size }

// share is the size of each of n pieces of bytes. It is whole cache lines, and so whole elements.
func share(bytes, n int) int { return (pieces(bytes, n) + 63) &^ 63 }

// after is the position k places after this rank's. Ranks send in that order, so that they do not all begin with one.
func (t *fullMesh) after(k int) int {
	if t.me+k >= len(t.links) {
		return t.me + k - len(t.links)
	}
	return t.me + k
}

// position is where others[k] is in the full mesh.
func (t *fullMesh) position(k int) int {
	if k >= t.me {
		return k + 1
	}
	return k
}

// barrier is a reduction of nothing, without the arithmetic.
func (c *call) barrier(t *fullMesh) *Error {
	for _, l := range t.others {
		if err := c.send(l, nil); err != nil {
			return err
		}
	}
	for k, l := range t.others {
		if _, err := c.receive(t.others[k:], 0); err != nil {
			return err
		}
		l.release()
	}
	return nil
}

// exchange sends the group's out[i] to position i and receives in[i] from it, then clears both. Where data flows one
// way only, empty frames flow the other, to pace it. This rank's own out is copied to its in, which must be the same
// memory or overlap no other block.
func (c *call) exchange(t *fullMesh, pairs pairing) *Error {
	g := c.group
	n := len(t.links)
	err := c.exchangeRounds(t, g.out[:n], g.in[:n], pairs)
	for i := range n {
		g.out[i], g.in[i] = nil, nil
	}
	return err
}

func (c *call) exchangeRounds(t *fullMesh, out, in [][]byte, pairs pairing) *Error {
	g, longest, incoming := c.group, 0, 0
	for i := range in {
		longest, incoming = max(longest, len(out[i]), len(in[i])), incoming+len(in[i])
	}
	if c.header.Verb == broadcast && g.layout.oneHost {
		incoming = int(c.header.Bytes) // of which one exchange may bring only a stretch
	}
	own := out[t.me]
	if unsafe.SliceData(own) == unsafe.SliceData(in[t.me]) {
		own = nil
	}
	for round := 0; round == 0 || round*t.chunk < longest; round++ {
		// due reports whether a frame goes the way of data in this round.
		due := func(data, opposite []byte) bool {
			return round == 0 && pairs == allPairs || len(data) > round*t.chunk || len(opposite) > (round+1)*t.chunk
		}
		for k := 1; k < len(t.links); k++ {
			if i := t.after(k); due(out[i], in[i]) {
				c.expect(out[i])
				if err := c.send(t.links[i], piece(out[i], round, t.chunk)); err != nil {
					return err
				}
			}
		}
		// Here the frames are on their way, and what has just been sent is still in the cache.
		if dst, src := piece(in[t.me], round, t.chunk), piece(own, round, t.chunk); incoming >= uncached {
			cache.CopyAround(dst, src)
		} else {
			cache.Copy(dst, src)
		}
		pending := t.others
		if round > 0 || pairs != allPairs {
			g.pending = g.pending[:0]
			for k, l := range t.others {
				if i := t.position(k); due(in[i], out[i]) {
					g.pending = append(g.pending, l)
				}
			}
			pending = g.pending
		}
		for k, l := range t.others {
			if len(pending) > 0 && pending[0] == l {
				block := in[t.position(k)]
				c.expect(block)
				dst := piece(block, round, t.chunk)
				payload, err := c.receive(pending, len(dst))
				if err != nil {
					return err
				}
				if incoming >= uncached {
					cache.CopyAround(dst, payload)
				} else {
					cache.CopyIn(dst, payload)
				}
				l.release()
				pending = pending[1:]
			}
		}
	}
	return nil
}

// uncached is the size from which a result goes around the cache, which could not hold it anyway.
const uncached = 16 << 20

// expect puts a block's size in the header of an AllToAll, so that each pair of ranks checks that it agrees.
func (c *call) expect(data []byte) {
	if c.header.Verb == allToAll {
		c.header.Bytes = int64(len(data))
	}
}

// fold receives a frame from each of the others, and sets dst to the reduction of those and own in the full mesh's order,
// divided by divisor if that is a part of the operation. dst may be own.
func (c *call) fold(t *fullMesh, dst, own []byte, divisor int) *Error {
	elements, op := c.element, c.op
	sofar := own
	if t.me > 1 {
		sofar = grow(&c.group.partial, len(dst))
	}
	for k, l := range t.others {
		theirs, err := c.receive(t.others[k:], len(dst))
		if err != nil {
			return err
		}
		switch {
		case len(dst) == 0:
		case k >= t.me:
			reduce.Combine(elements, op, dst, sofar, theirs)
			sofar = dst
		case t.me == 1:
			reduce.Combine(elements, op, dst, theirs, own)
			sofar = dst
		case k == 0:
			copy(sofar, theirs)
		default:
			reduce.Combine(elements, op, sofar, sofar, theirs)
			if k == t.me-1 {
				reduce.Combine(elements, op, dst, sofar, own)
				sofar = dst
			}
		}
		l.release()
	}
	if len(t.others) == 0 {
		copy(dst, own)
	}
	if op == reduce.Average && divisor > 1 {
		reduce.Divide(elements, dst, divisor)
	}
	return nil
}

// reduce leaves the reduction of every rank's src in root's dst, which may be its src. Other ranks pass no dst.
func (c *call) reduce(t *fullMesh, dst, src []byte, root, divisor int) *Error {
	// Sharing out the work takes a second round, and saves nothing between two ranks.
	const worthSharing = 16 << 10
	n, size := len(t.links), t.chunk
	shared := len(src)*(n-2) > worthSharing
	if shared {
		size *= n
	}
	for i := 0; i == 0 || i*size < len(src); i++ {
		var err *Error
		if shared {
			err = c.reduceShares(t, piece(dst, i, size), piece(src, i, size), root, divisor)
		} else {
			err = c.reduceWhole(t, piece(dst, i, size), piece(src, i, size), root, divisor)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// sendToRoot sends data to root, and empty frames to the rest.
func (c *call) sendToRoot(t *fullMesh, data []byte, root int) *Error {
	for k := 1; k < len(t.links); k++ {
		i, payload := t.after(k), data
		if root != everyRank && root != i {
			payload = nil
		}
		if err := c.send(t.links[i], payload); err != nil {
			return err
		}
	}
	return nil
}

// reduceWhole has each rank that wants the result compute all of it.
func (c *call) reduceWhole(t *fullMesh, dst, src []byte, root, divisor int) *Error {
	if err := c.sendToRoot(t, src, root); err != nil {
		return err
	}
	return c.fold(t, dst, src[:len(dst)], divisor)
}

// reduceShares has each rank compute one share of the result, and pass that on.
func (c *call) reduceShares(t *fullMesh, dst, src []byte, root, divisor int) *Error {
	size := share(len(src), len(t.links))
	for k := 1; k < len(t.links); k++ {
		if err := c.send(t.links[t.after(k)], piece(src, t.after(k), size)); err != nil {
			return err
		}
	}
	own, result := piece(src, t.me, size), piece(dst, t.me, size)
	if len(dst) == 0 {
		result = grow(&c.group.partial, len(own))
	}
	if err := c.fold(t, result, own, divisor); err != nil {
		return err
	}
	if err := c.sendToRoot(t, result, root); err != nil {
		return err
	}
	for k := range t.others {
		if err := c.receiveInto(t.others[k:], piece(dst, t.position(k), size)); err != nil {
			return err
		}
	}
	return nil
}

// reduceScatter reduces the group's out[i] on every rank into dst at position i, then clears out.
func (c *call) reduceScatter(t *fullMesh, dst []byte, divisor int) *Error {
	out := c.group.out[:len(t.links)]
	defer clear(out)
	longest := 0
	for _, block := range out {
		longest = max(longest, len(block))
	}
	for round := 0; round == 0 || round*t.chunk < longest; round++ {
		for k := 1; k < len(t.links); k++ {
			if err := c.send(t.links[t.after(k)], piece(out[t.after(k)], round, t.chunk)); err != nil {
				return err
			}
		}
		if err := c.fold(t, piece(dst, round, t.chunk), piece(out[t.me], round, t.chunk), divisor); err != nil {
			return err
		}
	}
	return nil
}

// broadcast copies root's data to the others. If there is much, root sends each a share, and they pass those around.
func (c *call) broadcast(t *fullMesh, data []byte, root int) *Error {
	g, n := c.group, len(t.links)
	// Among three ranks on one host, passing shares around takes as many copies, in twice the rounds.
	if n <= 2 || n == 3 && g.layout.oneHost || len(data) <= t.chunk {
		if t.me == root {
			for i := range n {
				g.out[i] = data
			}
		} else {
			g.in[root] = data
		}
		return c.exchange(t, allPairs)
	}
	for s, stretch := 0, (n-1)*t.chunk; s*stretch < len(data); s++ {
		part := piece(data, s, stretch)
		shareOf := func(i int) []byte { return piece(part, (i-root-1+n)%n, share(len(part), n-1)) }
		if t.me == root {
			for i := range n {
				g.out[i] = shareOf(i)
			}
		} else {
			g.in[root] = shareOf(t.me)
		}
		if err := c.exchange(t, allPairs); err != nil {
			return err
		}
		for i := range n {
			if t.me != root && i != root {
				g.out[i], g.in[i] = shareOf(t.me), shareOf(i)
			}
		}
		if err := c.exchange(t, pairsWithData); err != nil {
			return err
		}
	}
	return nil
}

// move copies data from one position to another. The rest of the full mesh takes no part.
func (c *call) move(t *fullMesh, dst, src []byte, from, to int) *Error {
	switch {
	case t.me == from && t.me == to:
		copy(dst, src)
	case t.me == from:
		c.group.out[to] = src
	case t.me == to:
		c.group.in[from] = dst
	}
	return c.exchange(t, pairsWithData)
}
