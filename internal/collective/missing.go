package collective

import (
	"cmp"
	"slices"

	"github.com/muster/muster/internal/collective/frame"
)

// The rank that a call waits for may only be waiting for another: a leader for its machine, or anyone for a rank that
// froze half-way through a round. So a collective that is held up says by whom, and the others blame those instead.

// missing lists the world ranks that hold up this call.
func (c *call) missing() (ranks []int) {
	if c.number == 0 { // the layout is not a Send's or a Recv's to read
		return c.missingAmong(c.owed)
	}
	switch layout := c.group.layout; {
	case layout == nil: // the call failed before it needed anyone
	case layout.local != nil && layout.leaders == nil: // only the leader hears of other machines
		ranks = append(c.missingAmong(c.owed), c.blamedBy(layout.local.links[0])...)
	default:
		ranks = c.missingAmong(slices.Concat(c.owed, c.owedNext))
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

func (c *call) missingAmong(owed []*link) (ranks []int) {
	late := slices.DeleteFunc(slices.Clone(owed), func(l *link) bool { return l.has(&c.header.Stream) })
	if c.blockedOn != nil {
		late = append(late, c.blockedOn)
	}
	for _, l := range late {
		if blamed := c.blamedBy(l); len(blamed) > 0 {
			ranks = append(ranks, blamed...)
		} else {
			ranks = append(ranks, l.rank)
		}
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// blamedBy returns whom a peer says that it waits for. One that froze while waiting may still name ranks that have
// since come, so this rank and those known to be waiting themselves are left out.
func (c *call) blamedBy(l *link) []int {
	links := c.endpoint.links
	says := func(l *link) []int { return l.notice(&c.header.Stream, frame.Waiting).Missing }
	return slices.DeleteFunc(slices.Clone(says(l)), func(rank int) bool {
		return rank < 0 || rank >= len(links) || links[rank] == nil || len(says(links[rank])) > 0
	})
}

// told is what a waiting call last said to the ranks of its own team, and to the other leaders.
type told struct{ team, leaders []int }

// tell brings the others up to date with who is missing, which is nobody once the wait is over.
func (c *call) tell(t *told, over bool) {
	layout := c.group.layout
	update := func(to *team, last *[]int, owed []*link) {
		var missing []int
		if !over {
			missing = c.missingAmong(owed)
		}
		if to != nil && !slices.Equal(missing, *last) {
			*last = missing
			c.endpoint.post(to.others, &c.header.Stream, frame.Waiting, notice{Missing: missing})
		}
	}
	update(cmp.Or(layout.local, layout.all), &t.team, slices.Concat(c.owed, c.owedNext))
	update(layout.leaders, &t.leaders, c.owed) // without owedNext, or two leaders would echo each other
}
