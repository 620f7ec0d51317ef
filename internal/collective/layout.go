package collective

import (
	"slices"

	"github.com/muster/muster/internal/collective/tcp"
)

// A team is some of a group's ranks, each of which talks directly to every other.
type team struct {
	links  []*link // by position; nil for this rank
	others []*link
	me     int
	chunk  int // the largest payload that all of its links take
}

// A layout is how a group lies on machines.
type layout struct {
	all *team
	// The rest is nil where all is good enough: on one machine, or with one rank on each.
	machines [][]int // the positions in the group of each machine's ranks, its leader first
	home     int     // this rank's machine
	local    *team
	leaders  *team // nil too unless this rank is one
}

// connect prepares the group for its first collective.
func (c *call) connect() *Error {
	if c.group.layout != nil {
		return nil
	}
	return c.survey()
}

// survey learns where the members are.
func (c *call) survey() *Error {
	g := c.group
	unknown := func(l *link) bool { return l.card.Load() == nil }
	for _, l := range g.others {
		if unknown(l) {
			l.lookUp()
		}
	}
	c.owed = g.others
	if err := c.await(func() bool { return !slices.ContainsFunc(g.others, unknown) }); err != nil {
		return err
	}

	var everyone, leaders []int
	var machines [][]int
	index := map[string]int{}
	for position := range g.ranks {
		name := g.card(position).Machine
		if _, ok := index[name]; !ok {
			index[name] = len(machines)
			machines, leaders = append(machines, nil), append(leaders, position)
		}
		machines[index[name]], everyone = append(machines[index[name]], position), append(everyone, position)
	}
	l := &layout{all: g.newTeam(everyone)}
	first := l.all.others
	if 1 < len(machines) && len(machines) < len(g.ranks) {
		l.machines, l.home = machines, index[g.endpoint.card.Machine]
		l.local = g.newTeam(machines[l.home])
		first = l.local.others
		if l.local.me == 0 {
			l.leaders = g.newTeam(leaders)
			first = slices.Concat(first, l.leaders.others)
		}
	}
	for _, link := range first {
		link.connect() // all at once, rather than each when its turn comes
	}
	g.layout, g.out, g.in = l, make([][]byte, len(g.ranks)), make([][]byte, len(g.ranks))
	return nil
}

func (g *Group) card(position int) *card {
	if position == g.me {
		return &g.endpoint.card
	}
	return g.links[position].card.Load()
}

func (g *Group) newTeam(positions []int) *team {
	t := &team{me: slices.Index(positions, g.me), chunk: tcp.MaxPayload}
	sharing := map[string]bool{}
	for _, position := range positions {
		t.links = append(t.links, g.links[position])
		if c := g.card(position); c.Socket != "" {
			if sharing[c.Machine] {
				t.chunk = g.endpoint.localChunk
			}
			sharing[c.Machine] = true
		}
	}
	t.others = slices.Concat(t.links[:t.me], t.links[t.me+1:])
	return t
}

// locate returns the machine of a position in the group, and its position in that machine's team.
func (l *layout) locate(position int) (machine, local int) {
	for machine, members := range l.machines {
		if local := slices.Index(members, position); local >= 0 {
			return machine, local
		}
	}
	panic("collective: a rank is on no machine")
}
