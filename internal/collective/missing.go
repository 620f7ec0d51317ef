package collective

import (
	"cmp"
	"slices"

	"github.com/muster/muster/internal/collective/frame"
)

// The rank that a call waits for may only be waiting for another: a leader for its host, or anyone for a rank that
// froze half-way through a round. So a waiting collective sends its list of missing ranks, and the others report those.

// missing lists the world ranks that hold up this call.
func (c *call) missing() (ranks []int) {
	if c.number == 0 { // a Send or Recv must not read the layout, which a collective may be writing
		return c.missingAmong(c.pending)
	}
	switch layout := c.group.layout; {
	case layout == nil: // the call failed before it needed anyone
	case layout.local != nil && layout.leaders == nil: // only the leader hears of other hosts
		ranks = append(c.missingAmong(c.pending), c.missingReportedBy(layout.local.links[0])...)
	default:
		ranks = c.missingAmong(slices.Concat(c.pending, c.pendingNext))
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

func (c *call) missingAmong(pending []*link) (ranks []int) {
	late := slices.DeleteFunc(slices.Clone(pending), func(l *link) bool { return l.has(&c.header.Stream) })
	if c.blockedOn != nil {
		late = append(late, c.blockedOn)
	}
	for _, l := range late {
		if reported := c.missingReportedBy(l); len(reported) > 0 {
			ranks = append(ranks, reported...)
		} else {
			ranks = append(ranks, l.rank)
		}
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// missingReportedBy returns the ranks that a peer says it waits for. A peer that froze while waiting may still name
// ranks that have since arrived, so this rank and those known to be waiting themselves are left out.
func (c *call) missingReportedBy(l *link) []int {
	links := c.endpoint.links
	reported := func(l *link) []int { return l.control(&c.header.Stream, frame.Waiting).Missing }
	return slices.DeleteFunc(slices.Clone(reported(l)), func(rank int) bool {
		return rank < 0 || rank >= len(links) || links[rank] == nil || len(reported(links[rank])) > 0
	})
}

// missingSent is what a waiting call last said to the ranks of its own full mesh, and to the other leaders.
type missingSent struct{ mesh, leaders []int }

// sendMissing brings the others up to date with who is missing, which is nobody once the wait is over.
func (c *call) sendMissing(t *missingSent, over bool) {
	layout := c.group.layout
	update := func(to *fullMesh, last *[]int, pending []*link) {
		var missing []int
		if !over {
			missing = c.missingAmong(pending)
		}
		if to != nil && !slices.Equal(missing, *last) {
			*last = missing
			c.endpoint.sendControl(to.others, &c.header.Stream, frame.Waiting, control{Missing: missing})
		}
	}
	update(cmp.Or(layout.local, layout.all), &t.mesh, slices.Concat(c.pending, c.pendingNext))
	update(layout.leaders, &t.leaders, c.pending) // without pendingNext, or two leaders would echo each other
}
