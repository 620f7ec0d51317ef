package lifecycle

import (
	"log/slog"
	"slices"
	"syscall"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/testkit"
)

// TestTwoLeadersNeverRunRanksAtOnce splits a job's nodes into three sides at random. The old leader is on the first,
// and each of the others tries a successor. Every link takes its own time, up to the node timeout, to be given up. Ranks
// ignore all but SIGKILL, and new agents keep coming to every leader.
func TestTwoLeadersNeverRunRanksAtOnce(t *testing.T) {
	succeeded := 0
	testkit.Check(t, 1500, func(t *rapid.T) {
		spec := job.NewSpec(job.Run)
		spec.Nodes, spec.Gang().MaxRestarts = rapid.IntRange(3, 7).Draw(t, "nodes"), 9
		switch rapid.IntRange(0, 2).Draw(t, "how it goes on") {
		case 0:
			spec.Spares = rapid.IntRange(1, spec.Nodes-1).Draw(t, "spares")
		case 1:
			spec.ReplaceTimeout = 5 * time.Minute
		case 2:
			spec.MinNodes = rapid.IntRange(1, spec.Nodes-1).Draw(t, "fewest nodes")
		}
		log, cut := slog.New(slog.DiscardHandler), time.Unix(1000, 0)
		noticed := func() time.Time {
			return cut.Add(time.Duration(rapid.Int64Range(0, int64(spec.NodeTimeout)).Draw(t, "delay")))
		}
		old := &side{machine: New(spec, log, cut), hosts: map[int]bool{0: true}}
		others := [2]side{}
		for i := range spec.Nodes {
			old.at(cut, job.Joined{Node: nodeAt(i)})
		}
		old.runUntil(cut)
		from, stoppedAll := old.machine.Succession(), cut
		for i := 1; i < spec.Nodes; i++ {
			which := rapid.IntRange(-1, 1).Draw(t, "side")
			if which < 0 {
				old.hosts[i] = true
				continue
			}
			s, stopped := &others[which], noticed().Add(spec.FailGrace)
			if s.machine == nil {
				s.machine, s.born = Succeed(spec, log, stopped, from, diagnose.LeaderLost("n0", "silent"), false), stopped
			}
			stoppedAll = slices.MaxFunc([]time.Time{stoppedAll, stopped}, time.Time.Compare)
			follower := nodeAt(len(s.events))
			follower.Survivor = true
			s.at(slices.MaxFunc([]time.Time{s.born, stopped}, time.Time.Compare), job.Joined{Node: follower})
			old.at(noticed(), job.Lost{Node: i, Why: "silent", Silent: true})
			old.at(cut.Add(spec.StopTime()), job.Joined{Node: job.Node{Index: i, Host: "new"}})
		}
		end := cut.Add(time.Hour)
		old.runUntil(end)
		leaders := 0
		for i := range others {
			s := &others[i]
			if s.machine == nil {
				continue
			}
			for index := len(s.events); index < spec.Nodes; index++ {
				s.at(s.born.Add(time.Second), job.Joined{Node: job.Node{Index: index, Host: "new"}})
			}
			s.runUntil(end)
			if s.firstStart.IsZero() {
				continue
			}
			leaders++
			succeeded++
			if old.live > 0 || old.lastExit.After(s.firstStart) || stoppedAll.After(s.firstStart) || leaders > 1 {
				t.Fatalf("a successor starts ranks at %v; the old leader has %d, and stopped the last at %v", s.firstStart, old.live, old.lastExit)
			}
		}
	})
	if succeeded == 0 {
		t.Error("no successor ever started ranks")
	}
}

// side is a leader with the agents that it can reach.
type side struct {
	machine *Machine
	born    time.Time
	hosts   map[int]bool // nil for all
	events  []timedEvent

	view                 job.View
	live                 int
	firstStart, lastExit time.Time
}

type timedEvent struct {
	at    time.Time
	event job.Event
}

func (s *side) at(when time.Time, event job.Event) {
	s.events = append(s.events, timedEvent{when, event})
}

func (s *side) runUntil(end time.Time) {
	for {
		slices.SortStableFunc(s.events, func(a, b timedEvent) int { return a.at.Compare(b.at) })
		next := timedEvent{s.machine.Deadline(), job.Tick{}}
		if len(s.events) > 0 && (next.at.IsZero() || !s.events[0].at.After(next.at)) {
			next, s.events = s.events[0], s.events[1:]
		} else if next.at.IsZero() || next.at.After(end) {
			return
		}
		for _, action := range s.machine.Step(next.at, next.event) {
			s.carryOut(next.at, action)
		}
	}
}

func (s *side) carryOut(now time.Time, action job.Action) {
	reached := func(n job.Node) bool { return s.hosts == nil || s.hosts[n.Index] || n.Host == "new" }
	switch a := action.(type) {
	case job.Start:
		s.view, s.live = a.View, a.View.Size
		if s.firstStart.IsZero() {
			s.firstStart = now
		}
	case job.Signal:
		for _, rank := range s.view.Ranks() {
			if a.Signal == syscall.SIGKILL && reached(s.view.ShareOf(rank).Node) {
				s.at(now, job.Exited{Exit: job.Exit{Process: s.view.Process(rank), Signal: a.Signal, Stopped: true}})
				s.live, s.lastExit = 0, now
			}
		}
	case job.Clear:
		s.live = 0
		for _, share := range s.view.Shares {
			if reached(share.Node) {
				s.at(now, job.Cleared{Role: a.Role, Node: share.Node.Index})
			}
		}
	}
}
