package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/muster/muster/internal/observe/status"
)

// A slow rank comes last to its collectives, and so waits in them less than the others do. Its delay is the share of
// the time that the other members of a group wait in that group, less the share that it waits in any. So a rank that
// is late because it waited elsewhere is not blamed. Only shares are compared, and no clocks.

// Shares are how much a rank has waited of each sixth of the recent past.
type Shares [6]float64

func (s Shares) mean() (mean float64) {
	for _, share := range s {
		mean += share / float64(len(s))
	}
	return mean
}

// Usage is how much a rank has lately waited in collectives, as found by sampling.
type Usage struct {
	Seconds status.Seconds // what "lately" is
	Samples int
	Shares  Shares
	Groups  []GroupUsage
}

// GroupUsage is the part of that in one group.
type GroupUsage struct {
	Group  string
	Shares Shares
	Begun  uint8 // a bit for each sixth in which a wait began
}

const (
	leastSamples = 60
	// leastDelay is what a straggler costs, beyond the noise of sampling.
	leastDelay = 0.1
)

func findStragglers(ranks map[int]*status.Rank, sightings []Sighting) {
	type member struct {
		GroupUsage
		*Sighting
	}
	groups := map[string][]member{}
	for i, s := range sightings {
		for _, g := range s.Usage.Groups {
			groups[g.Group] = append(groups[g.Group], member{g, &sightings[i]})
		}
	}
	for _, members := range groups {
		if len(members) < 2 {
			continue
		}
		slices.SortFunc(members, func(a, b member) int { return compareShares(a.Shares, b.Shares) })
		for i, m := range members {
			r, middle := ranks[m.Rank], (len(members)-1)/2 // the median of the others
			if middle >= i {
				middle++
			}
			if r == nil {
				continue
			}
			typical, delay := members[middle], Shares{}
			for part := range delay {
				delay[part] = typical.Shares[part] - m.Usage.Shares[part]
			}
			span, samples := min(m.Usage.Seconds, typical.Usage.Seconds), min(m.Usage.Samples, typical.Usage.Samples)
			if awaited := status.Seconds(math.Round(100*delay.mean()*float64(span)) / 100); awaited > r.Awaited {
				r.Awaited, r.Lately = awaited, span
			}
			r.Straggler = r.Straggler || persists(delay, typical.Begun, samples)
		}
	}
}

// persists wants a delay overall, and in three sixths that have waits of their own, which one long pause never has.
// One of them must be recent.
func persists(delay Shares, begun uint8, samples int) bool {
	if samples < leastSamples || delay.mean() < leastDelay+2/math.Sqrt(float64(samples)) {
		return false
	}
	delayed, latest := 0, 0
	for part, share := range delay {
		if begun>>part&1 == 1 && share >= leastDelay+1/math.Sqrt(float64(samples/len(delay))) {
			delayed, latest = delayed+1, part
		}
	}
	return delayed >= 3 && latest >= len(delay)-2
}

func compareShares(a, b Shares) int { return cmp.Compare(a.mean(), b.mean()) }

// Stragglers names the ranks that keep slowing the job, if any do.
func Stragglers(ranks []status.Rank) string {
	slow := where(ranks, func(r status.Rank) bool { return r.Straggler })
	if slow == nil {
		return ""
	}
	worst := status.Rank{}
	for _, r := range ranks {
		if r.Straggler && r.Awaited > worst.Awaited {
			worst = r
		}
	}
	return fmt.Sprintf("%s: the others have waited %s of the last %s for %s", are(slow, slow.Agree("a straggler", "stragglers")),
		worst.Awaited.Duration().Round(100*time.Millisecond), worst.Lately.Duration().Round(time.Second), slow.Agree("it", "them"))
}
