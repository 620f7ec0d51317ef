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
	case layout.tree != nil && layout.leaders == nil: // only the parent hears of other subtrees
		ranks = append(c.missingAmong(c.pending), c.missingReportedBy(layout.tree.parent[0])...)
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

// missingSent is what a waiting call last said to the ranks of its own full mesh or its children, to its parent, and to
// the other leaders.
type missingSent struct{ local, parent, leaders []int }

// sendMissing brings the others up to date with who is missing, which is nobody once the wait is over.
func (c *call) sendMissing(t *missingSent, over bool) {
	layout := c.group.layout
	update := func(to []*link, last *[]int, missing []int) {
		if over {
			missing = nil
		}
		if !slices.Equal(missing, *last) {
			*last = missing
			c.endpoint.sendControl(to, &c.header.Stream, frame.Waiting, control{Missing: missing})
		}
	}
	if tree := layout.tree; tree == nil {
		update(cmp.Or(layout.local, layout.all).others, &t.local, c.missingAmong(slices.Concat(c.pending, c.pendingNext)))
	} else {
		update(tree.children, &t.local, c.missing())
		update(tree.parent, &t.parent, c.missingBelow(tree))
	}
	if layout.leaders != nil {
		// Without pendingNext, or two leaders would echo each other.
		update(layout.leaders.others, &t.leaders, c.missingAmong(c.pending))
	}
}

// missingBelow leaves out what the parent has said, or the two would echo each other.
func (c *call) missingBelow(t *tree) []int {
	if c.blockedOn != nil && !slices.Contains(t.children, c.blockedOn) {
		return nil
	}
	return c.missingAmong(slices.DeleteFunc(slices.Clone(c.pending), func(l *link) bool { return !slices.Contains(t.children, l) }))
}
