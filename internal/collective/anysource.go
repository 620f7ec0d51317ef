package collective

import (
	"context"
	"slices"

	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/collective/reduce"
)

// RecvAny fills data with the next message that any member sends with this tag, and returns that member. It passes
// over the members for which reserved, if given, is true. Members may leave meanwhile: it fails when the last has.
func (g *Group) RecvAny(ctx context.Context, data []byte, t reduce.Type, tag int64, reserved func(int) bool) (int, error) {
	c := call{receiver: true}
	c.header.Tag = tag
	if err := c.start(ctx, g, &arguments{verb: message, bytes: len(data), t: t}); err != nil {
		return -1, c.fail(err)
	}
	c.header.Kind = frame.Message
	from, err := c.claimSender(reserved)
	if err != nil {
		return -1, c.fail(err)
	}
	c.watched = g.links[from : from+1]
	defer g.links[from].unclaim(c.header.Stream)
	return from, c.end(c.receiveMessage(c.watched, data))
}

// claimSender waits for a member whose message has begun to come, and claims its stream.
func (c *call) claimSender(reserved func(int) bool) (int, *Error) {
	g, stream := c.group, c.header.Stream
	if len(g.others) == 0 {
		return -1, c.invalid("no other rank could send")
	}
	from := int(g.lastSender.Load()) // the search begins after it, so that a busy sender cannot starve the others
	found := func() bool {
		for range g.links {
			from = (from + 1) % len(g.links)
			l := g.links[from]
			if l == nil || !l.has(&stream) || reserved != nil && reserved(from) || !l.claim(stream) {
				continue
			}
			if l.has(&stream) { // or another call took it just before the claim
				g.lastSender.Store(int64(from))
				return true
			}
			l.unclaim(stream)
		}
		return false
	}
	if found() {
		return from, nil
	}
	for _, l := range g.others {
		l.connect() // only a link tells that its peer has ended the task
	}
	for c.pending = slices.Clone(g.others); ; {
		err := c.await(found)
		if err == nil {
			return from, nil
		}
		if err.Reason != Gone && err.Reason != MovedOn || c.interrupted() {
			return -1, err
		}
		left := slices.IndexFunc(c.pending, func(l *link) bool { return slices.Contains(err.Ranks, l.rank) })
		if left < 0 || len(c.pending) == 1 {
			return -1, err
		}
		c.pending = slices.Delete(c.pending, left, left+1)
	}
}
