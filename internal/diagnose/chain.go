package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
)

// Hold is some ranks that wait for one thing.
type Hold struct {
	Ranks, For  job.RankSet
	status.Wait // the first rank's, with the longest time
}

// String completes "they wait".
func (h Hold) String() string {
	switch {
	case h.Mismatch != "":
		return h.Wait.String() + ", but " + printable.Line(h.Mismatch)
	case h.Outside && h.Kind != status.ForKey:
		return h.Wait.String() + " for " + h.Wait.For
	case h.For != nil && h.Kind != status.ForKey:
		return h.Wait.String() + " for " + h.For.Named()
	}
	return h.Wait.String()
}

// waitGraph says who waits for whom.
type waitGraph struct {
	holds  []*Hold
	holdOf map[int]*Hold
}

// newWaitGraph leaves out of those waited for the ranks that are only waiting in the same call, further along it.
func newWaitGraph(ranks []status.Rank) waitGraph {
	type key struct{ kind, what, call string }
	type absent struct {
		*Hold
		ranks string
	}
	g, byKey, seen := waitGraph{holdOf: map[int]*Hold{}}, map[key]*Hold{}, map[absent]bool{}
	for _, r := range ranks {
		w := r.Wait
		if w == nil || lingers(r) { // whom it waits for in order to exit is beside the point
			continue
		}
		k := key{string(w.Kind), w.What, w.Call}
		h := byKey[k]
		if h == nil {
			h = &Hold{Wait: *w}
			byKey[k], g.holds = h, append(g.holds, h)
		}
		h.Ranks, h.Seconds, g.holdOf[r.Rank] = append(h.Ranks, r.Rank), max(h.Seconds, w.Seconds), h
		if !seen[absent{h, w.For}] {
			seen[absent{h, w.For}], h.For = true, append(h.For, w.Missing...)
		}
	}
	for _, h := range g.holds {
		slices.Sort(h.For)
		h.For = slices.Compact(h.For)
		if h.Mismatch == "" {
			h.For = slices.DeleteFunc(h.For, h.Ranks.Has)
		}
		if len(h.For) == 0 {
			h.For = nil
		}
	}
	return g
}

func (g waitGraph) longest() *Hold {
	if g.holds == nil {
		return nil
	}
	return slices.MaxFunc(g.holds, func(a, b *Hold) int { return cmp.Compare(a.Seconds, b.Seconds) })
}

// LongestHold returns the wait that has lasted longest.
func LongestHold(ranks []status.Rank) (hold Hold, found bool) {
	if h := newWaitGraph(ranks).longest(); h != nil {
		return *h, true
	}
	return hold, false
}

// Chain is a path of waits, each for ranks that are in the next.
type Chain struct {
	Holds []*Hold
	// Roots are where it ends: those that the last wait is for and that wait for nobody, or the odd ones of a mismatch.
	Roots job.RankSet
	Cycle bool // the last wait is for ranks in an earlier one
}

// mostLinks of a chain are put into words.
const mostLinks = 5

// follow finds the shortest way from a wait to a root, or else one into a cycle.
func (g waitGraph) follow(start *Hold) Chain {
	from := map[*Hold]*Hold{start: nil}
	pathTo := func(h *Hold) (path []*Hold) {
		for ; h != nil; h = from[h] {
			path = append(path, h)
		}
		slices.Reverse(path)
		return path
	}
	for queue := []*Hold{start}; len(queue) > 0; queue = queue[1:] {
		h := queue[0]
		if h.Mismatch != "" {
			path := pathTo(h)
			if h == start { // speak of it as the majority sees it
				path[0] = g.commonest(h.Call)
			}
			return Chain{Holds: path, Roots: h.For}
		}
		var roots job.RankSet
		for _, rank := range h.For {
			next := g.holdOf[rank]
			if _, seen := from[next]; next == nil || next.For == nil && next.Mismatch == "" {
				roots = append(roots, rank)
			} else if !seen {
				from[next], queue = h, append(queue, next)
			}
		}
		if roots != nil || h.For == nil {
			return Chain{Holds: pathTo(h), Roots: roots}
		}
	}
	cycle := Chain{Cycle: true}
	for h, seen := start, map[*Hold]bool{}; !seen[h]; h = g.holdOf[h.For[0]] {
		seen[h], cycle.Holds = true, append(cycle.Holds, h)
	}
	return cycle
}

func (g waitGraph) commonest(call string) (most *Hold) {
	for _, h := range g.holds {
		if h.Call == call && (most == nil || len(h.Ranks) > len(most.Ranks)) {
			most = h
		}
	}
	return most
}

// LongestChain returns the chain through the wait that has lasted longest. It has no Holds if nobody waits.
func LongestChain(ranks []status.Rank) Chain {
	g := newWaitGraph(ranks)
	if g.holds == nil {
		return Chain{}
	}
	c := g.follow(g.longest())
	for len(c.Holds) < mostLinks { // begin with those who wait for the waiters
		at := slices.IndexFunc(g.holds, func(h *Hold) bool {
			return h.Mismatch == "" && !slices.Contains(c.Holds, h) && slices.ContainsFunc(c.Holds[0].Ranks, h.For.Has)
		})
		if at < 0 {
			break
		}
		c.Holds = slices.Insert(c.Holds, 0, g.holds[at])
	}
	return c
}

func (c Chain) last() *Hold { return c.Holds[len(c.Holds)-1] }

// Line is the chain as a sentence.
func (c Chain) Line(ranks []status.Rank) string {
	first := c.Holds[0]
	return fmt.Sprintf("%s %s waited %s %s", first.Ranks.Named(), first.Ranks.Agree("has", "have"), first.Seconds, c.Words(ranks))
}

// Words completes "the first ranks wait".
func (c Chain) Words(ranks []status.Rank) string {
	text := c.Holds[0].String()
	for i := 1; i < len(c.Holds); i++ {
		before, h := c.Holds[i-1], c.Holds[i]
		if left := len(c.Holds) - 1 - i; i == mostLinks-1 && left > 0 {
			i, h = i+left, c.last()
			text += fmt.Sprintf("; and so on, until %s %s %s", h.Ranks.Named(), h.Ranks.Agree("waits", "wait"), h)
			continue
		}
		inside := slices.DeleteFunc(slices.Clone(before.For), func(rank int) bool { return !h.Ranks.Has(rank) })
		text += which(before.For, inside) + inside.Agree("waits ", "wait ") + h.String()
	}
	if c.Cycle {
		return text + ": they wait for each other"
	}
	if doing := c.rootsDoing(ranks); doing != "" && c.last().Mismatch == "" {
		text += which(c.last().For, c.Roots) + doing
	} else if c.last().Mismatch == "" && len(c.Roots) < len(c.last().For) {
		text += which(c.last().For, c.Roots) + c.Roots.Agree("waits", "wait") + " for nobody"
	}
	return text
}

func which(all, some job.RankSet) string {
	if len(all) == len(some) {
		return ", which "
	}
	return ", of which " + some.Named() + " "
}

// rootsDoing says what the roots do, if it is the same for all, or else where a few of them are.
func (c Chain) rootsDoing(ranks []status.Rank) string {
	var doings []string
	is := c.Roots.Agree("is ", "are ")
	for _, r := range ranks {
		doing := ""
		switch {
		case !c.Roots.Has(r.Rank):
			continue
		case r.State == status.Stopped:
			doing = is + "stopped"
		case r.At != "" && r.State != status.Exited && c.last().Kind == status.InCollective:
			doing = is + "at " + printable.Line(r.At)
		}
		if !slices.Contains(doings, doing) && len(doings) <= mostPlaces {
			doings = append(doings, doing)
		}
	}
	if len(doings) > mostPlaces || slices.Contains(doings, "") {
		return ""
	}
	text := strings.Join(doings, " or ")
	return strings.ReplaceAll(text, " or "+is, " or ")
}

const mostPlaces = 3

// FindHoldup explains the failure of a rank that gave up waiting, from a look at the ranks just afterwards.
func FindHoldup(s status.Status, waiter int) job.Holdup {
	holdup := job.Holdup{Stacks: stackLines(s), StackOf: map[int]string{}}
	for _, r := range s.Ranks {
		holdup.StackOf[r.Rank] = r.Stack
	}
	g := newWaitGraph(s.Ranks)
	start := g.holdOf[waiter]
	if at := slices.IndexFunc(g.holds, func(h *Hold) bool { return h.Mismatch != "" }); start == nil && at >= 0 {
		start = g.holds[at] // the library aborted the waiter, before it could tell of its call
	}
	if start == nil {
		return holdup
	}
	if c := g.follow(start); c.Roots != nil || c.Cycle || c.last().Mismatch != "" {
		holdup.Line, holdup.Suspects, holdup.Mismatch = c.Line(s.Ranks), c.Roots, c.last().Mismatch != ""
	}
	return holdup
}
