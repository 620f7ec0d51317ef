package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
)

// This file turns a framework's records of its collectives into waits. The members of a group number their
// collectives alike, so a rank that is in number N waits for those that have entered fewer.

// Records are what an agent has seen of its ranks' collectives.
type Records struct {
	Positions []Position
	Ranks     []Sighting
}

// Sighting is what concerns one rank alone.
type Sighting struct {
	Rank   int
	Known  bool           `json:",omitempty"` // its positions are all there: it has not used any other group
	Busy   bool           `json:",omitempty"` // it is too busy to answer, which a rank that waits on the CPU is not
	Waited status.Seconds `json:",omitempty"` // in the position that it waits in
	Usage  Usage          `json:",omitzero"`
}

// Position is how far some ranks have come in one group.
type Position struct {
	Ranks    job.RankSet
	Group    string
	Members  []Run
	OnDevice bool  // its collectives wait on a GPU, whatever the CPU does
	Entered  int64 // the number of their latest collective
	Call
	Waits bool // in Call. A rank waits in one group at most
	Ended bool // the call did, and may have failed, so it was a wait only if somebody is missing from it
}

// Run is the ranks from a first to a last, by a step.
type Run [3]int

// Call is one collective, or a send or receive.
type Call struct {
	Seq      int64
	Op, Data string // as in "all_reduce" and "4 float32"; they must agree among the members
	Site     string
	Peer     *int
}

func (c Call) signature() string {
	if c.Data == "" {
		return c.Op
	}
	return c.Op + " of " + c.Data
}

// Merge gives the ranks that are alike one position.
func Merge(positions []Position) (merged []Position) {
	type likeness struct {
		group, op, data, site string
		entered, seq          int64
		waits, ended          bool
	}
	index := map[likeness]int{}
	for _, p := range positions {
		key := likeness{p.Group, p.Op, p.Data, p.Site, p.Entered, p.Seq, p.Waits, p.Ended}
		if at, known := index[key]; known && p.Peer == nil {
			merged[at].Ranks = append(merged[at].Ranks, p.Ranks...)
		} else {
			p.Ranks = slices.Clone(p.Ranks)
			index[key], merged = len(merged), append(merged, p)
		}
	}
	return merged
}

// Apply adds to the ranks whom each waits for, and how long each has been waited for.
func Apply(ranks []status.Rank, records Records) {
	byRank, sightings := make(map[int]*status.Rank, len(ranks)), make(map[int]Sighting, len(records.Ranks))
	for i := range ranks {
		byRank[ranks[i].Rank] = &ranks[i]
	}
	for _, s := range records.Ranks {
		sightings[s.Rank] = s
	}
	groups := map[string][]Position{}
	for _, p := range Merge(records.Positions) {
		groups[p.Group] = append(groups[p.Group], p)
	}
	for _, positions := range groups {
		g := group{positions: positions, sightings: sightings, missing: map[int64]absence{}}
		slices.SortStableFunc(positions, func(a, b Position) int { return cmp.Compare(a.Seq, b.Seq) })
		for _, p := range positions {
			wait, waits := g.wait(p)
			for _, rank := range p.Ranks {
				// A wait that muster sees by itself is certain, while a call may be running in the background.
				if r := byRank[rank]; waits && r != nil && r.Wait == nil {
					wait.Seconds = sightings[rank].Waited
					r.Wait = new(wait)
				}
			}
		}
	}
	for _, r := range byRank { // muster's own collectives do not know their callers
		if w := r.Wait; w != nil && w.Kind == status.InCollective && w.Call == "" {
			w.Site = r.At
		}
	}
	findStragglers(byRank, records.Ranks)
}

// mostCalls of one group are looked into. Ranks that are further ahead wait for at least those that the last does.
const mostCalls = 8

type group struct {
	positions []Position // in the order of their calls
	sightings map[int]Sighting
	missing   map[int64]absence // by the call's number
	latest    absence
}

// absence is who keeps a call from finishing.
type absence struct {
	ranks   job.RankSet
	text    string
	certain bool
	calls   []Position // one for each signature, the commonest first
}

func (g *group) wait(p Position) (w status.Wait, waits bool) {
	if !p.Waits {
		return w, false
	}
	w = status.Wait{Kind: status.InCollective, What: fmt.Sprint(p.Op, " ", p.Seq), Site: p.Site, Call: fmt.Sprint(p.Group, " ", p.Seq)}
	if p.Peer != nil {
		w.What, w.Call, w.Missing = p.Op, fmt.Sprint(p.Group, " with ", *p.Peer), job.RankSet{*p.Peer}
		w.For = w.Missing.String()
		return w, !p.Ended
	}
	a, known := g.missing[p.Seq]
	if !known && len(g.missing) < mostCalls {
		a = g.absent(p)
		g.missing[p.Seq], g.latest = a, a
	} else if !known && len(g.latest.calls) < 2 {
		a = g.latest
	}
	w.Missing, w.For = a.ranks, a.text
	if len(a.calls) > 1 {
		w.What, w.Mismatch = w.What+strings.TrimPrefix(p.signature(), p.Op), otherCalls(p, a.calls)
		if p.signature() != a.calls[0].signature() {
			w.For = a.calls[0].Ranks.String()
		}
	}
	return w, !p.Ended || a.certain
}

func (g *group) absent(p Position) absence {
	a := absence{calls: g.callsAt(p.Seq), certain: true}
	if len(a.calls) < 2 {
		a.ranks, a.certain = g.behind(p)
	} else if len(a.calls[0].Ranks) > len(a.calls[1].Ranks) {
		for _, odd := range a.calls[1:] {
			a.ranks = append(a.ranks, odd.Ranks...)
		}
		slices.Sort(a.ranks)
	}
	a.text = a.ranks.String()
	return a
}

// behind lists the members that have not entered p's call. If it knows of none, and of only one member knows nothing,
// it must be that one.
func (g *group) behind(p Position) (ranks job.RankSet, certain bool) {
	entered := map[int]int64{}
	for _, other := range g.positions {
		for _, rank := range other.Ranks {
			entered[rank] = other.Entered
		}
	}
	var unknown job.RankSet
	for _, run := range p.Members {
		for rank := max(0, run[0]); rank <= min(run[1], job.MaxRanks); rank += min(max(1, run[2]), job.MaxRanks) {
			switch s := g.sightings[rank]; {
			case entered[rank] >= p.Seq:
			case s.Known, s.Busy && !p.OnDevice:
				ranks = append(ranks, rank)
			default:
				unknown = append(unknown, rank)
			}
		}
	}
	if ranks == nil && len(unknown) == 1 {
		return unknown, g.sightings[unknown[0]].Busy
	}
	return ranks, ranks != nil
}

func (g *group) callsAt(seq int64) []Position {
	bySignature := map[string]Position{}
	for _, p := range g.positions {
		if p.Seq == seq && p.Peer == nil && p.Op != "" && p.Op != "coalesced" {
			alike, known := bySignature[p.signature()]
			if !known {
				alike.Call = p.Call
			}
			alike.Ranks = append(alike.Ranks, p.Ranks...)
			bySignature[p.signature()] = alike
		}
	}
	calls := slices.Collect(maps.Values(bySignature))
	for _, c := range calls {
		slices.Sort(c.Ranks)
	}
	slices.SortFunc(calls, func(a, b Position) int { return cmp.Or(len(b.Ranks)-len(a.Ranks), slices.Compare(a.Ranks, b.Ranks)) })
	return calls
}

// otherCalls says what was called in place of p's call.
func otherCalls(p Position, calls []Position) string {
	const most = 3
	var parts []string
	for _, c := range calls {
		if c.signature() != p.signature() && len(parts) < most {
			parts = append(parts, fmt.Sprintf("%s called %s%s", c.Ranks.Named(), c.signature(), status.AtSite(c.Site)))
		}
	}
	return strings.Join(parts, ", and ")
}
