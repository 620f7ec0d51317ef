package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
)

func where(ranks []Rank, keep func(Rank) bool) (set job.RankSet) {
	for _, r := range ranks {
		if keep(r) {
			set = append(set, r.Rank)
		}
	}
	return set
}

func inState(ranks []Rank, state State) job.RankSet {
	return where(ranks, func(r Rank) bool { return r.State == state })
}

func are(set job.RankSet, what string) string {
	return fmt.Sprintf("%s %s %s", set.Named(), set.Agree("is", "are"), what)
}

// Diagnose says in one line what the ranks are doing, and who holds the others up, if it can tell.
func Diagnose(ranks []Rank) (line string, suspects job.RankSet) {
	if lost := inState(ranks, Unreachable); lost != nil {
		first := ranks[slices.IndexFunc(ranks, func(r Rank) bool { return r.State == Unreachable })]
		return are(lost, "out of reach: the agent on "+printable.Line(first.Host)+" does not answer"), lost
	}
	stopped := inState(ranks, Stopped)
	if hold, found := LongestHold(ranks); found && (hold.For != nil || stopped == nil) {
		line := fmt.Sprintf("%s %s waited %s %s", hold.Ranks.Named(), hold.Ranks.Agree("has", "have"), hold.Seconds, hold)
		if hold.For != nil && !slices.ContainsFunc(hold.For, func(rank int) bool { return !stopped.Has(rank) }) {
			line += ", which " + hold.For.Agree("is", "are") + " stopped"
		}
		return line, hold.For
	}
	if stopped != nil {
		return are(stopped, "stopped"), stopped
	}

	asleep, exited := inState(ranks, Sleeping), inState(ranks, Exited)
	spinning := where(ranks, func(r Rank) bool { return r.SpinningIn != "" })
	working := where(ranks, func(r Rank) bool { return r.State == Running && r.SpinningIn == "" })
	var parts []string
	if working != nil {
		parts = append(parts, are(working, "running"))
	}
	if spinning != nil {
		library := ranks[slices.IndexFunc(ranks, func(r Rank) bool { return r.SpinningIn != "" })].SpinningIn
		parts = append(parts, are(spinning, "spinning in "+printable.Line(library)))
		if working == nil {
			suspects = asleep
		}
	}
	if asleep != nil {
		quiet := Seconds(1e18)
		for _, r := range ranks {
			if r.State == Sleeping {
				quiet = min(quiet, r.Silent)
			}
		}
		parts = append(parts, are(asleep, "asleep, and silent for "+quiet.String()))
	}
	if exited != nil {
		parts = append(parts, exited.Named()+exited.Agree(" has", " have")+" exited")
	}
	return strings.Join(parts, "; "), suspects
}

// Hold is some ranks that wait for one thing.
type Hold struct {
	Ranks, For job.RankSet
	Kind       WaitKind
	What       string
	Seconds    Seconds
}

// String completes "they wait".
func (h Hold) String() string {
	if h.Kind == ForKey {
		return "for " + printable.Line(h.What)
	}
	if h.For == nil {
		return "in " + printable.Line(h.What)
	}
	return fmt.Sprintf("in %s for %s", printable.Line(h.What), h.For.Named())
}

// LongestHold returns the wait that has lasted longest. Ranks that are only waiting in the same call, further along
// its chain, are not among those waited for.
func LongestHold(ranks []Rank) (hold Hold, found bool) {
	for _, r := range ranks {
		if w := r.Wait; w != nil && (!found || w.Seconds > hold.Seconds) {
			hold, found = Hold{Kind: w.Kind, What: w.What, Seconds: w.Seconds}, true
		}
	}
	missing, seen := map[int]bool{}, map[string]bool{}
	for _, r := range ranks {
		if w := r.Wait; w != nil && w.Kind == hold.Kind && w.What == hold.What {
			if hold.Ranks = append(hold.Ranks, r.Rank); !seen[w.For] {
				seen[w.For] = true
				for _, rank := range w.Missing {
					missing[rank] = true
				}
			}
		}
	}
	for rank := range missing {
		if !hold.Ranks.Has(rank) {
			hold.For = append(hold.For, rank)
		}
	}
	slices.SortFunc(hold.For, cmp.Compare)
	return hold, found
}
