package leader

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/store/c10d"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// survey is a probe that agents have yet to answer.
type survey struct {
	awaited int
	answers map[*seat]proto.Probed
	done    func()
}

// sight is what a survey found.
type sight struct {
	status.Status
	suspects job.RankSet
	answers  map[*seat]proto.Probed
}

// inspect looks at the job, and calls then when the agents have answered or have had their time. With only, it asks
// that agent alone.
func (l *Leader) inspect(depth proto.Depth, only *seat, then func(sight)) {
	s := &survey{answers: map[*seat]proto.Probed{}}
	if depth == proto.Leader || l.attempt.began.IsZero() {
		then(l.assemble(s.answers, nil))
		return
	}
	shares := slices.DeleteFunc(slices.Clone(l.plan.Shares), func(share job.Share) bool {
		return only != nil && l.seats[share.Node.Index] != only
	})
	l.lastSurvey++
	id, probe := l.lastSurvey, proto.Probe{Depth: depth}
	if len(l.torchWaits()) > 0 {
		probe.TorchPort = l.attempt.services.Ports[framework.TorchPort]
	}
	for _, share := range shares {
		if agent := l.seats[share.Node.Index]; agent != nil {
			s.awaited++
			agent.link.Send(wire.Frame{Message: probe, Call: id})
		}
	}
	s.done = func() {
		if l.surveys[id] != nil {
			delete(l.surveys, id)
			then(l.assemble(s.answers, shares))
		}
	}
	l.surveys[id] = s
	patience := 5 * time.Second
	if depth == proto.Stacks {
		patience = 20 * time.Second
	}
	l.loop.After(patience, s.done)
}

func (l *Leader) probed(agent *seat, id uint64, answer proto.Probed) {
	if s := l.surveys[id]; s != nil {
		if s.answers[agent] = answer; len(s.answers) == s.awaited {
			s.done()
		}
	}
}

func (l *Leader) torchWaits() []c10d.Wait {
	if services := l.attempt.services; services != nil && services.Torch != nil {
		return services.Torch.Waits()
	}
	return nil
}

func (l *Leader) assemble(answers map[*seat]proto.Probed, shares []job.Share) sight {
	s := sight{answers: answers, Status: status.Status{
		Version: 1, Job: l.Job, Name: l.Spec.Name, Mode: l.Spec.Mode, Age: status.Since(l.started),
		Attempt: l.attempt.number, Nodes: len(l.seats), Size: l.plan.Size, Ranks: []status.Rank{},
	}}
	waits, torchWaits := l.waits(), l.torchWaits()
	for _, share := range shares {
		answer, answered := answers[l.seats[share.Node.Index]]
		for _, w := range torchWaits {
			if rank, ours := answer.TorchPeers[int(w.Peer.Port())]; ours && waits[rank] == nil {
				waits[rank] = &status.Wait{Kind: status.ForKey, What: quoteKeys(w.Keys) + " of torch's store", Seconds: status.Since(w.Since)}
			}
		}
		for i, rank := range share.Ranks() {
			r := status.Rank{Rank: rank, State: status.Unreachable}
			if answered && len(answer.Ranks) == share.Count {
				r = answer.Ranks[i]
			} else if at := slices.IndexFunc(l.attempt.gone, func(e proto.Error) bool { return e.Rank == rank }); answered && at >= 0 {
				r.State, r.ExitCode = status.Exited, new(l.attempt.gone[at].ExitCode)
			} else if answered { // it is not the agent's child, or not yet
				r.State = status.Running
			}
			if t := l.pool.current(rank); t != nil {
				r.Task = t.Name
			}
			r.Host, r.Wait = share.Node.Host, waits[rank]
			s.Ranks = append(s.Ranks, r)
		}
	}
	s.Diagnosis, s.suspects = status.Diagnose(s.Ranks)
	l.judgeHealth(&s.Status)
	return s
}

// judgeHealth also overrules the diagnosis where the leader knows better than the ranks' states can show.
func (l *Leader) judgeHealth(s *status.Status) {
	p := l.pool
	failed := slices.ContainsFunc(l.attempt.gone, func(e proto.Error) bool { return e.ExitCode != 0 })
	s.Healthy, s.Ready = !failed, !failed && !l.attempt.began.IsZero()
	if l.Spec.Mode.Pool() {
		s.Pool = &status.Pool{Unfinished: len(p.tasks), Submitted: p.lastTask, Failed: p.failed}
		s.Healthy = p.state != broken
		s.Ready = l.plan.Size > 0 && !p.draining && (p.state == serving || p.state == unopened)
		idle := len(p.tasks) == 0 && !slices.ContainsFunc(s.Ranks, func(r status.Rank) bool {
			return r.State == status.Stopped || r.State == status.Unreachable
		})
		switch {
		case p.state == broken:
			s.Diagnosis, _, _ = strings.Cut(p.failure.Message, "\n")
		case p.state == unopened:
			s.Diagnosis = "the pool awaits its first client"
		case p.state == serving && idle:
			s.Diagnosis = "the pool is idle"
		}
	}
	s.Diagnosis = cmp.Or(l.machine.Awaited(), s.Diagnosis)
}

// waits returns, by rank, the longest wait that the leader knows of by itself.
func (l *Leader) waits() map[int]*status.Wait {
	waits := map[int]*status.Wait{}
	note := func(rank int, w status.Wait, since time.Time) {
		if w.Seconds = status.Since(since); rank >= 0 && (waits[rank] == nil || waits[rank].Seconds < w.Seconds) {
			waits[rank] = &w
		}
	}
	for name, s := range l.attempt.spaces {
		// Nobody waits in the barrier of InitSpace, and MPI_Init may not either.
		if len(s.barrier) > 0 && name != proto.InitSpace {
			missing := s.barrier.missing(l.plan.Size)
			w := status.Wait{Kind: status.InBarrier, What: "a barrier", For: missing.String(), Missing: missing}
			if name == proto.PMISpace {
				w.What = "MPI's start-up barrier"
			}
			for rank, arrivals := range s.barrier {
				note(rank, w, arrivals[0].since)
			}
		}
	}
	for _, w := range l.keyWaits() {
		if w.space != proto.LinksSpace { // the collective that needs the link speaks for itself
			note(w.client.rank, status.Wait{Kind: status.ForKey, What: quoteKeys(w.missing())}, w.since)
		}
	}
	for c, w := range l.attempt.collectives {
		note(c.rank, status.Wait{Kind: status.InCollective, What: w.What, For: w.Ranks.String(), Missing: w.Ranks}, w.since)
	}
	return waits
}

// longestHold is the longest of those waits.
func (l *Leader) longestHold() (status.Hold, bool) {
	waits := l.waits()
	var ranks []status.Rank
	for _, rank := range slices.Sorted(maps.Keys(waits)) {
		ranks = append(ranks, status.Rank{Rank: rank, Wait: waits[rank]})
	}
	return status.LongestHold(ranks)
}

// collectiveWait is a rank's own word that a collective of its has long been waiting.
type collectiveWait struct {
	proto.Waiting
	since time.Time
}

// collectivePatience is how long a collective waits before it says so.
const collectivePatience = time.Second

func (l *Leader) waiting(c *client, m proto.Waiting) {
	before, known := l.attempt.collectives[c]
	if !known {
		before.since = time.Now().Add(-collectivePatience)
	}
	if m.What != "" {
		slices.Sort(m.Ranks)
		l.attempt.collectives[c] = collectiveWait{m, before.since}
		l.pool.releaseDeserted(c)
	} else if known {
		delete(l.attempt.collectives, c)
		l.timeline.waited(c.rank, before.What, before.since)
	}
}
