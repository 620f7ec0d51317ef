package collective

import (
	"cmp"
	"slices"

	"github.com/muster/muster/internal/collective/tcp"
	"github.com/muster/muster/internal/job"
)

// A team is some of a group's ranks, each of which talks directly to every other.
type team struct {
	links  []*link // by position; nil for this rank
	others []*link
	me     int
	chunk  int // the largest payload that all of its links take
}

// A layout is how a group lies on machines. It follows from Config.Hosts, so that a rank needs the addresses of only
// those members that it talks to.
type layout struct {
	all *team
	// These are nil where all is good enough: on one machine, or with one rank on each.
	machines [][]int // the positions in the group of each machine's ranks, its leader first
	home     int     // this rank's machine
	local    *team
	leaders  *team // nil too unless this rank is one
}

func (g *Group) newLayout() *layout {
	var leaders []int
	var machines [][]int
	hosts, index := g.endpoint.config.Hosts, map[string]int{}
	for position, rank := range g.ranks {
		machine, seen := index[hosts[rank]]
		if !seen {
			machine = len(machines)
			index[hosts[rank]] = machine
			machines, leaders = append(machines, nil), append(leaders, position)
		}
		machines[machine] = append(machines[machine], position)
	}
	l := &layout{all: g.newTeam(job.RanksWhere(len(g.ranks), func(int) bool { return true }))}
	if len(machines) < len(g.ranks) {
		l.all.chunk = g.endpoint.localChunk
	}
	if 1 < len(machines) && len(machines) < len(g.ranks) {
		l.machines, l.home = machines, index[hosts[g.ranks[g.me]]]
		l.local = g.newTeam(machines[l.home])
		l.local.chunk = g.endpoint.localChunk
		if l.local.me == 0 {
			l.leaders = g.newTeam(leaders)
		}
	}
	return l
}

func (g *Group) newTeam(positions []int) *team {
	t := &team{me: slices.Index(positions, g.me), chunk: tcp.MaxPayload}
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
	return c.connectTeams()
}

// connectTeams starts making the links of this rank's teams all at once, and waits for the addresses of their members.
func (c *call) connectTeams() *Error {
	g := c.group
	g.layout, g.out, g.in = g.newLayout(), make([][]byte, len(g.ranks)), make([][]byte, len(g.ranks))
	own := cmp.Or(g.layout.local, g.layout.all)
	if g.layout.leaders != nil {
		c.owedNext = g.layout.leaders.others
	}
	c.owed = slices.Concat(own.others, c.owedNext)
	for _, l := range c.owed {
		l.connect()
	}
	hasAddress := func(l *link) bool { return l.card.Load() != nil }
	if err := c.await(func() bool {
		c.owed = slices.DeleteFunc(c.owed, hasAddress)
		return len(c.owed) == 0
	}); err != nil {
		return err
	}
	// Only shared memory needs the smaller frames.
	if g.endpoint.card.Socket == "" && !slices.ContainsFunc(own.others, func(l *link) bool { return l.card.Load().Socket != "" }) {
		own.chunk = tcp.MaxPayload
	}
	c.owedNext, g.connected = nil, true
	return nil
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
