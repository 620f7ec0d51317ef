package leader

import (
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire/proto"
)

// longestPause is the most time between two looks into one long wait.
const longestPause = time.Minute

// finding is what the last look inside the ranks has shown of a long wait.
type finding struct {
	of      string // the wait, as far as the leader knows it by itself
	what    string
	began   time.Time
	renewAt time.Time
	looking bool
}

// watching sums up what the agents have said of the hooks in the gang's ranks.
func (g *gang) watching() (all proto.Watching) {
	for _, agent := range g.agents {
		all.Any, all.Blocked = all.Any || agent.watching[g.role.Name].Any, all.Blocked || agent.watching[g.role.Name].Blocked
	}
	return all
}

// explainWait returns what the hooks show of a long wait, which is nothing until the agents have answered. They are
// asked less often as it lasts.
func (m *stallMonitor) explainWait(of string) (what string, lasted status.Seconds) {
	if m.finding == nil || m.finding.of != of {
		m.finding = &finding{of: of}
	}
	f := m.finding
	if !f.looking && time.Now().After(f.renewAt) {
		f.looking = true
		m.inspectWith(proto.Probe{Depth: proto.Processes, Collectives: true}, nil, func(s snapshot) {
			f.looking, f.what, f.renewAt = false, "", time.Now().Add(longWait)
			if chain := diagnose.LongestChain(s.Ranks); chain.Holds != nil {
				longest, _ := diagnose.LongestHold(s.Ranks)
				f.what, f.began = chain.Holds[0].Ranks.Named()+" "+chain.Words(s.Ranks), time.Now().Add(-longest.Seconds.Duration())
				f.renewAt = time.Now().Add(min(longestPause, max(longWait, longest.Seconds.Duration()/2)))
			}
		})
	}
	if f.what == "" {
		return "", 0
	}
	return f.what, status.Since(f.began)
}

// findHoldup looks at the other ranks, before they are stopped, when one has timed out or met a mismatch.
func (g *gang) findHoldup(exit job.Exit) {
	a := g.attempt
	if a.inspected || exit.Stopped || !exit.Failed() || g.pool != nil || !a.view.Has(exit.Process) {
		return
	}
	if lastwords.Classify(exit.Tail) != lastwords.Waiter && !lastwords.Mismatch(exit.Tail) || !g.watching().Any {
		return
	}
	a.inspected = true
	g.step(job.Inspecting{Process: exit.Process})
	g.inspectWith(proto.Probe{Depth: proto.Stacks, Collectives: true, AfterFailure: true}, nil, func(s snapshot) {
		g.step(job.Inspected{Process: exit.Process, Holdup: diagnose.FindHoldup(s.Status, exit.Rank)})
	})
}
