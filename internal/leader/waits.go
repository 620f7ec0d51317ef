package leader

import (
	"slices"
	"time"

	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/store/c10d"
	"github.com/muster/muster/internal/wire/proto"
)

// waits returns, by rank, the longest wait that the leader knows of by itself.
func (g *gang) waits() map[int]*status.Wait {
	a, waits := g.attempt, map[int]*status.Wait{}
	note := func(rank int, w status.Wait, since time.Time) {
		w.Seconds = status.Since(since)
		if rank >= 0 && (waits[rank] == nil || waits[rank].Seconds < w.Seconds) {
			waits[rank] = &w
		}
	}
	for name, s := range a.spaces {
		// Nobody waits in the barrier of InitSpace, and MPI_Init may not either.
		if len(s.barrier) > 0 && name != proto.InitSpace {
			missing := s.barrier.missing(a.view.Size)
			w := status.Wait{Kind: status.InBarrier, What: "a barrier", For: missing.String(), Missing: missing}
			if name == proto.PMISpace { // which does not say what its barrier is for
				w.What, w.AtExit = "MPI_Init", len(a.spaces[proto.InitSpace].barrier) == 0
				if w.AtExit {
					w.What += " or MPI_Finalize"
				}
			}
			for rank, arrivals := range s.barrier {
				note(rank, w, arrivals[0].since)
			}
		}
	}
	g.eachKeyWait(func(w *wait, owner *gang, in proto.Space) {
		if in == proto.LinksSpace { // the collective that needs the link speaks for itself
			return
		}
		s := owner.attempt.spaces[in]
		what := quoteKeys(s.Missing(s.keyWaits[w].keys))
		if owner != g {
			what += " of role " + owner.role.Name
		}
		note(w.client.Rank, status.Wait{Kind: status.ForKey, What: what, Outside: owner != g}, w.since)
	})
	g.noteMPIWaits(note)
	for c, w := range a.collectives {
		wait := status.Wait{Kind: status.InCollective, What: w.What, For: w.Ranks.String(), Missing: w.Ranks}
		if b := c.bridge; b != nil {
			awaited := b.awaitedBy(c)
			wait.For, wait.Missing = b.labels(awaited), nil
			for _, position := range awaited {
				if p := b.places[position]; p.gang == g {
					wait.Missing = append(wait.Missing, p.rank)
				}
			}
			slices.Sort(wait.Missing)
			wait.Outside = len(wait.Missing) < len(awaited)
		}
		note(c.Rank, wait, w.since)
	}
	return waits
}

func (a *attempt) describe(w c10d.Wait) *status.Wait {
	return &status.Wait{Kind: status.ForKey, What: quoteKeys(w.Keys) + " of " + a.services.Store.Name, Seconds: status.Since(w.Since)}
}

// collectiveWait is a rank's own word that a collective of its has long been waiting.
type collectiveWait struct {
	proto.Waiting
	since time.Time
}

// collectiveDelay is how long a collective waits before it says so.
const collectiveDelay = time.Second

func (a *attempt) noteCollective(c *client, m proto.Waiting) {
	before, known := a.collectives[c]
	if !known {
		before.since = time.Now().Add(-collectiveDelay)
	}
	if m.What != "" {
		slices.Sort(m.Ranks)
		a.collectives[c] = collectiveWait{m, before.since}
	} else if known {
		delete(a.collectives, c)
		a.timeline.waited(c.Rank, before.What, before.since)
	}
}
