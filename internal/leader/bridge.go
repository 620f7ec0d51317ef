package leader

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// bridge is a group across roles. It forms once each of its places has a client, and from then on it takes no other:
// whoever asks for that name again is in the next bridge. So members need not agree on how often they have made one.
type bridge struct {
	*Leader
	name    string
	places  []place
	members []*client // by position; nil for one that is yet to come, or has gone
	present int
	links   *space
	peers   *proto.Peers // nil until it has formed
	lost    []int        // positions, the first cause first
}

// place is a rank of a gang.
type place struct {
	gang *gang
	rank int
}

func (p place) String() string { return job.RankSet{p.rank}.NamedIn(p.gang.role.Name) }

func (l *Leader) joinBridge(c *client, call uint64, m proto.Bridge) error {
	g := l.gangOf(m.Self.Role)
	if g == nil || m.Self.Rank < 0 || c.Rank != job.Nobody || len(c.waits) > 0 {
		return errors.New("only a rank can join a bridge, on a connection that it has opened for that")
	}
	self := g.attempt.view.Resolve(m.Self.Rank, m.Self.Incarnation)
	if err := g.checkRank(self, m); err != nil {
		return err
	}
	places, err := l.placesOf(m.Parts)
	if err != nil {
		return fmt.Errorf("bridge %.100q: %w", m.Name, err)
	}
	position := slices.Index(places, place{g, self.Rank})
	if position < 0 {
		c.reply(call, proto.Bridged{Rank: job.Nobody, Size: len(places)})
		return nil
	}
	b, err := l.formingBridge(m.Name, places)
	if err != nil {
		return err
	}
	if earlier := b.members[position]; earlier != nil {
		b.evict(earlier, proto.Refuse(errors.New("another process of this rank has joined it since")))
	}
	c.Process, c.gang, c.bridge, c.position = self, g, b, position
	b.members[position], l.bridges[b] = c, true
	c.reply(call, proto.Bridged{Rank: position, Size: len(places)})
	if b.present++; b.present == len(places) {
		b.form()
	}
	return nil
}

func (l *Leader) placesOf(parts []proto.Part) (places []place, _ error) {
	seen := map[place]bool{}
	for _, part := range parts {
		g, err := l.findGang(part.Role)
		if err != nil {
			return nil, err
		}
		if part.Ranks == nil {
			part.Ranks = job.Share{Count: g.plan.Size}.Ranks()
		}
		for _, rank := range part.Ranks {
			p := place{g, rank}
			if rank < 0 || rank >= g.plan.Size {
				return nil, fmt.Errorf("there is no %s, whose last is %d", p, g.plan.Size-1)
			} else if seen[p] {
				return nil, fmt.Errorf("it lists %s twice", p)
			}
			places, seen[p] = append(places, p), true
		}
	}
	if places == nil {
		return nil, errors.New("it has no members")
	}
	return places, nil
}

// formingBridge finds or makes the one to join. Bridges that have no member in common may share a name.
func (l *Leader) formingBridge(name string, places []place) (*bridge, error) {
	for b := range l.bridges {
		switch {
		case b.name != name || b.peers != nil:
		case slices.Equal(b.places, places):
			return b, nil
		case slices.ContainsFunc(places, func(p place) bool { return slices.Contains(b.places, p) }):
			why := fmt.Errorf("its members disagree on who they are: %s, or %s", labels(b.places), labels(places))
			b.dissolve(proto.Refuse(why))
			return nil, fmt.Errorf("bridge %.100q: %w", name, why)
		}
	}
	return &bridge{Leader: l, name: name, places: places, members: make([]*client, len(places)), links: newSpace()}, nil
}

func (b *bridge) form() {
	b.peers = &proto.Peers{Key: make([]byte, 32), Ports: b.Spec.Ports}
	rand.Read(b.peers.Key)
	addrs := b.addresses()
	for i, c := range b.members {
		if i == 0 || c.conn != b.members[i-1].conn {
			node := c.conn.join.Node
			b.peers.Blocks = append(b.peers.Blocks, proto.Block{Node: node.Index, Host: node.Host, Addr: addrs.of(c.conn).String()})
		}
		b.peers.Blocks[len(b.peers.Blocks)-1].Count++
		c.reply(0, proto.Formed{})
	}
}

// serve handles a request of a member's.
func (b *bridge) serve(c *client, f wire.Frame) error {
	switch m := f.Message.(type) {
	case proto.Locate:
		if b.peers == nil {
			absent := b.absent()
			return proto.Error{Kind: proto.KindTimeout, Ranks: absent, Message: fmt.Sprintf(
				"%s %s not made it", b.labels(absent), absent.Agree("has", "have"))}
		}
		c.reply(f.Call, *b.peers)
	case proto.Get, proto.Set, proto.Add:
		return c.gang.serveSpace(c, f, b.links, proto.LinksSpace)
	case proto.Waiting:
		m.Ranks = slices.DeleteFunc(m.Ranks, func(position int) bool { return position < 0 || position >= len(b.places) })
		c.gang.attempt.noteCollective(c, m)
	case proto.Retire:
		b.retire()
		c.reply(f.Call, proto.OK{})
	case proto.Advanced:
		c.gang.attempt.watchdog.advanced()
	default:
		return fmt.Errorf("a bridge takes no %T", m)
	}
	return nil
}

func (b *bridge) absent() job.RankSet {
	return job.RanksWhere(len(b.places), func(position int) bool { return b.members[position] == nil })
}

// awaitedBy returns the positions that a member has long been waiting for.
func (b *bridge) awaitedBy(c *client) job.RankSet {
	w, waits := c.gang.attempt.collectives[c]
	if waits && b.peers == nil {
		return b.absent()
	}
	return w.Ranks
}

// awaited returns the places that any member has long been waiting for.
func (b *bridge) awaited() (places []place) {
	for _, c := range b.members {
		if c == nil {
			continue
		}
		positions := b.awaitedBy(c)
		for _, position := range positions {
			places = append(places, b.places[position])
		}
		if b.peers == nil && len(positions) > 0 { // all wait for the same
			break
		}
	}
	return places
}

func (b *bridge) labels(positions job.RankSet) string {
	places := make([]place, len(positions))
	for i, position := range positions {
		places[i] = b.places[position]
	}
	return labels(places)
}

// labels names places in their order, as in "trainer:0 generator:0-3".
func labels(places []place) string {
	var runs []string
	for len(places) > 0 {
		first, ranks := places[0], job.RankSet{places[0].rank}
		for places = places[1:]; len(places) > 0 && places[0].gang == first.gang && places[0].rank > ranks[len(ranks)-1]; places = places[1:] {
			ranks = append(ranks, places[0].rank)
		}
		runs = append(runs, job.Label(first.gang.role.Name, ranks.String()))
	}
	return strings.Join(runs, " ")
}
