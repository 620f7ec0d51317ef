package collective

import (
	"cmp"
	"slices"

	"github.com/muster/muster/internal/collective/tcp"
	"github.com/muster/muster/internal/job"
)

// A fullMesh is some of a group's ranks, each of which talks directly to every other.
type fullMesh struct {
	links  []*link // by position; nil for this rank
	others []*link
	me     int
	chunk  int // the largest payload that all of its links take
}

// A layout is how a group lies on hosts. It follows from Config.Hosts, so that a rank needs the addresses of only
// those members that it talks to.
type layout struct {
	all     *fullMesh
	oneHost bool
	// These are nil where all is good enough: on one host with few ranks, or with one rank on each.
	hosts   [][]int // the positions in the group of each host's ranks, its leader first
	ownHost int     // this rank's host
	local   *fullMesh
	leaders *fullMesh // nil too unless this rank is one
	tree    *tree     // if any host has many ranks, it replaces local, whose links are then made only on demand
}

func (g *Group) newLayout() *layout {
	var leaders []int
	var hosts [][]int
	hostOf, index := g.endpoint.config.Hosts, map[string]int{}
	for position, rank := range g.ranks {
		host, seen := index[hostOf[rank]]
		if !seen {
			host = len(hosts)
			index[hostOf[rank]] = host
			hosts, leaders = append(hosts, nil), append(leaders, position)
		}
		hosts[host] = append(hosts[host], position)
	}
	l := &layout{all: g.newFullMesh(job.RanksWhere(len(g.ranks), func(int) bool { return true }))}
	l.oneHost = len(hosts) == 1
	if len(hosts) < len(g.ranks) {
		l.all.chunk = g.endpoint.localChunk
	}
	meshed := cmp.Or(g.endpoint.config.maxMeshed, maxMeshed)
	inTrees := slices.ContainsFunc(hosts, func(members []int) bool { return len(members) > meshed })
	if inTrees || 1 < len(hosts) && len(hosts) < len(g.ranks) {
		l.hosts, l.ownHost = hosts, index[hostOf[g.ranks[g.me]]]
		l.local = g.newFullMesh(hosts[l.ownHost])
		l.local.chunk = g.endpoint.localChunk
		if l.local.me == 0 {
			l.leaders = g.newFullMesh(leaders)
		}
		if inTrees {
			l.tree = newTree(l.local, min(maxChildren, meshed))
		}
	}
	return l
}

func (g *Group) newFullMesh(positions []int) *fullMesh {
	t := &fullMesh{me: slices.Index(positions, g.me), chunk: tcp.MaxPayload}
	for _, position := range positions {
		t.links = append(t.links, g.links[position])
	}
	t.others = slices.Concat(t.links[:t.me], t.links[t.me+1:])
	return t
}

// connect prepares the group for its first collective.
func (c *call) connect() *Error {
	if c.group.connected {
		return nil
	}
	return c.connectMeshes()
}

// connectMeshes starts making the links of this rank's full meshes or tree all at once, and waits for their addresses.
func (c *call) connectMeshes() *Error {
	g := c.group
	g.layout, g.out, g.in = g.newLayout(), make([][]byte, len(g.ranks)), make([][]byte, len(g.ranks))
	own := cmp.Or(g.layout.local, g.layout.all)
	if g.layout.leaders != nil {
		c.pendingNext = g.layout.leaders.others
	}
	neighbours := own.others
	if g.layout.tree != nil {
		neighbours = g.layout.tree.neighbours
	}
	c.pending = slices.Concat(neighbours, c.pendingNext)
	for _, l := range c.pending {
		l.connect()
	}
	hasAddress := func(l *link) bool { return l.address.Load() != nil }
	if err := c.await(func() bool {
		c.pending = slices.DeleteFunc(c.pending, hasAddress)
		return len(c.pending) == 0
	}); err != nil {
		return err
	}
	// Only shared memory needs the smaller frames. In a tree, a rank does not know whether the others share any.
	sharesMemory := func(l *link) bool { return l.address.Load().Socket != "" }
	if g.layout.tree == nil && g.endpoint.address.Socket == "" && !slices.ContainsFunc(own.others, sharesMemory) {
		own.chunk = tcp.MaxPayload
	}
	c.pendingNext, g.connected = nil, true
	return nil
}

// locate returns the host of a position in the group, and its position in that host's full mesh.
func (l *layout) locate(position int) (host, local int) {
	for host, members := range l.hosts {
		if local := slices.Index(members, position); local >= 0 {
			return host, local
		}
	}
	panic("collective: a rank is on no machine")
}
