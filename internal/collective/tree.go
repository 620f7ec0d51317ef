package collective

import (
	"slices"

	"github.com/muster/muster/internal/collective/reduce"
)

// This file has the algorithms for hosts with so many ranks that a link for each pair would cost too much. Their ranks
// form a tree instead, whose root is the leader.

const (
	// maxMeshed is the most ranks of a group that a host links all to all.
	maxMeshed = 16
	// maxChildren bounds how many times its own data a rank combines or copies.
	maxChildren = 4
)

// A tree is one rank's neighbours in its host's tree. Each subtree is a run of consecutive ranks, its root first.
type tree struct {
	parent, children []*link // the leader has no parent, and any other rank one
	neighbours       []*link
	chunk            int
}

func newTree(host *fullMesh, fanOut int) *tree {
	t := &tree{chunk: host.chunk}
	root, end := 0, len(host.links)
	subtree := func() int { return pieces(end-root-1, fanOut) } // the size of each below root, but for the last
	for root != host.me {
		t.parent = host.links[root : root+1]
		size := subtree()
		root += 1 + (host.me-root-1)/size*size
		end = min(end, root+size)
	}
	for child := root + 1; child < end; child += subtree() {
		t.children = append(t.children, host.links[child])
	}
	t.neighbours = slices.Concat(t.parent, t.children)
	return t
}

// linkToLeader lets the news of a failure go around the ranks above this one, which pass on nothing until they call.
func (c *call) linkToLeader() {
	if c.number == 0 { // a Send or Recv must not read the layout, which a collective may be writing
		return
	}
	if l := c.group.layout; l != nil && l.tree != nil && l.leaders == nil {
		l.local.links[0].connect()
	}
}

// flow passes a segment through this rank, with a call of step for each frame. An empty frame goes the other way, so
// that no rank gets more than a segment ahead, and both ends of a link see the other's call.
func (c *call) flow(from, to []*link, frames int, step func(i int) *Error) *Error {
	if err := c.sendToEach(from, nil); err != nil {
		return err
	}
	for i := range max(frames, 1) {
		if err := step(i); err != nil {
			return err
		}
	}
	for k := range to {
		if err := c.receiveInto(to[k:], nil); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) sendToEach(links []*link, payload []byte) *Error {
	for _, l := range links {
		if err := c.send(l, payload); err != nil {
			return err
		}
	}
	return nil
}

// reduceUp leaves the reduction of every rank's src in the leader's dst, which may be its src.
func (c *call) reduceUp(t *tree, dst, src []byte) *Error {
	return c.flow(t.children, t.parent, pieces(len(src), t.chunk), func(i int) *Error {
		sofar, result := piece(src, i, t.chunk), piece(dst, i, t.chunk)
		if t.parent != nil && t.children != nil {
			result = grow(&c.group.partial, len(sofar))
		}
		for k, l := range t.children {
			theirs, err := c.receive(t.children[k:], len(sofar))
			if err != nil {
				return err
			}
			if len(sofar) > 0 {
				reduce.Combine(c.element, c.op, result, sofar, theirs)
				sofar = result
			}
			l.release()
		}
		if t.neighbours == nil {
			copy(result, sofar)
		}
		return c.sendToEach(t.parent, sofar)
	})
}

// broadcastDown copies the leader's data to the others. It only reads that of a rank which has it already.
func (c *call) broadcastDown(t *tree, data []byte, hasIt bool) *Error {
	return c.flow(t.parent, t.children, pieces(len(data), t.chunk), func(i int) *Error {
		part := piece(data, i, t.chunk)
		for _, l := range t.parent {
			payload, err := c.receive(t.parent, len(part))
			if err != nil {
				return err
			}
			if !hasIt {
				copy(part, payload)
			}
			l.release()
		}
		return c.sendToEach(t.children, part)
	})
}

// allGatherInTrees completes data, in which each rank has its own block.
func (c *call) allGatherInTrees(data []byte, size int) *Error {
	g, l := c.group, c.group.layout
	if l.leaders == nil {
		g.out[0] = piece(data, g.me, size)
	} else {
		for j := range l.local.links {
			g.in[j] = l.block(data, size, l.ownHost, j)
		}
	}
	err := c.exchange(l.local, pairsWithData)
	for j := 0; err == nil && j < l.mostRanksPerHost(); j++ {
		err = c.allGatherAmongLeaders(data, size, j)
	}
	for s := 0; err == nil && s*segment < len(data); s++ {
		err = c.broadcastDown(l.tree, piece(data, s, segment), false)
	}
	return err
}

// reduceScatterInTrees packs a stretch of every block into one segment, host by host, and reduces that as a whole.
func (c *call) reduceScatterInTrees(dst, src []byte) *Error {
	g, l := c.group, c.group.layout
	stretch := share(segment, len(g.ranks))
	for s := range pieces(len(dst), stretch) {
		result := piece(dst, s, stretch)
		packed := grow(&g.staging, len(result)*len(g.ranks))[:0]
		for _, members := range l.hosts {
			for _, position := range members {
				packed = append(packed, piece(piece(src, position, len(dst)), s, stretch)...)
			}
		}
		if err := c.reduceUp(l.tree, packed, packed); err != nil {
			return err
		}
		var ours []byte
		for host, members := range l.hosts {
			theirs := packed[:len(members)*len(result)]
			packed = packed[len(theirs):]
			if host == l.ownHost {
				ours = theirs
			}
			if l.leaders != nil {
				g.out[host] = theirs
			}
		}
		if l.leaders != nil {
			if err := c.reduceScatter(l.leaders, ours, len(g.ranks)); err != nil {
				return err
			}
		}
		if err := c.broadcastDown(l.tree, ours, false); err != nil {
			return err
		}
		copy(result, piece(ours, l.local.me, len(result)))
	}
	return nil
}
