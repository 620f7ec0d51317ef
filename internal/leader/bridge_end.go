package leader

import (
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// This file is how a bridge loses its members, and ends.

// exitTime is how long after a member has hung up its process may end, which then is the better thing to tell.
const exitTime = time.Second

const makeAgain = "begins a new attempt: make the bridge again"

func (b *bridge) vacate(c *client) {
	b.members[c.position] = nil
	if b.present--; b.present == 0 {
		delete(b.bridges, b)
	}
}

func (b *bridge) detached(c *client) {
	if b.members[c.position] != c {
		return
	}
	b.vacate(c)
	if b.peers != nil {
		b.loop.After(exitTime, func() { b.lose(b.departure(c.position, "has left the bridge")) })
	}
}

// departure says "lost rank", by which a verdict tells victims from the culprit.
func (b *bridge) departure(position int, what string) proto.Error {
	p := b.places[position]
	text := fmt.Sprintf("lost rank %d, which is %s and %s", position, p, what)
	if b.lifecycle.Renews(p.gang.role.Name) {
		text += "; that role " + makeAgain
	}
	return proto.Error{Kind: proto.KindRankDied, Rank: position, Message: text}
}

// lose tells the members of one that is gone. What it has sent still arrives.
func (b *bridge) lose(departure proto.Error) {
	if slices.Contains(b.lost, departure.Rank) {
		return
	}
	b.lost = append(b.lost, departure.Rank)
	for _, c := range b.members {
		if c != nil {
			c.reply(0, proto.Left{Ranks: []proto.Error{departure}})
		}
	}
}

// retire has all members ask for a new bridge, unless they may still have to read what a lost one has sent.
func (b *bridge) retire() {
	for _, c := range b.members {
		if c != nil && b.peers != nil && b.lost == nil {
			c.reply(0, proto.Retire{})
		}
	}
}

func (b *bridge) evict(c *client, why proto.Error) {
	c.reply(0, proto.Interrupt{Cause: why})
	c.gang.attempt.noteCollective(c, proto.Waiting{})
	b.vacate(c)
}

func (b *bridge) dissolve(why proto.Error) {
	for _, c := range b.members {
		if c != nil {
			b.evict(c, why)
		}
	}
}

// leaveBridges tells of a rank that has ended.
func (g *gang) leaveBridges(exit job.Exit) {
	for b := range g.bridges {
		if position := slices.Index(b.places, place{g, exit.Rank}); position >= 0 && b.peers != nil {
			departure := b.departure(position, exit.Fate())
			departure.ExitCode = exit.Status()
			b.lose(departure)
		}
	}
}

// endBridges ends those of the gang's present attempt. In one that is still forming, the others wait on for the next.
func (g *gang) endBridges() {
	for b := range g.bridges {
		position := slices.IndexFunc(b.places, func(p place) bool { return p.gang == g })
		if position < 0 {
			continue
		}
		if i := slices.IndexFunc(b.lost, func(lost int) bool { return b.places[lost].gang == g }); i >= 0 {
			position = b.lost[i]
		}
		why := proto.Error{Kind: proto.KindRankDied, Rank: position, Message: fmt.Sprintf("lost rank %d, as role %s %s", position, g.role.Name, makeAgain)}
		for _, c := range b.members {
			if c != nil && (b.peers != nil || c.gang == g) {
				b.evict(c, why)
			}
		}
	}
}

// failHopelessBridges ends those in which a member waits for one that cannot come.
func (l *Leader) failHopelessBridges() {
	for b := range l.bridges {
		for _, c := range b.members {
			if c == nil {
				continue
			}
			for _, position := range b.awaitedBy(c) {
				if what := b.places[position].whyAbsent(); what != "" && b.present > 0 {
					b.dissolve(b.departure(position, what))
				}
			}
		}
	}
}

// whyAbsent says why a rank will not come to a bridge, or nothing if it still may. A pool's worker could be given
// another task, but its driver is more likely waiting for the very rank that waits for the worker.
func (p place) whyAbsent() string {
	g := p.gang
	gone := slices.IndexFunc(g.attempt.gone, func(e proto.Error) bool { return e.Rank == p.rank })
	switch {
	case g.lifecycle.Renews(g.role.Name):
	case g.finished || gone >= 0 && (g.pool != nil || g.running()):
		return "has ended"
	case g.pool != nil && g.pool.RunsNoMore(p.rank):
		return "has no task left, as the job is ending"
	case g.attempt.failedLast[p.rank]:
		if _, busy := g.pool.Doing(p.rank); !busy {
			return "has been idle since its task failed"
		}
	}
	return ""
}
