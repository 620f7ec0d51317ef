package leader

import (
	"cmp"
	"slices"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// How long agents get to answer a probe, and one for stacks.
const probeTimeout, stacksTimeout = 5 * time.Second, 20 * time.Second

// probes are those that agents have yet to answer.
type probes struct {
	open map[uint64]*probe
	last uint64
}

type probe struct {
	awaited int
	answers map[*conn]proto.Probed
	done    func()
}

func (p *probes) answered(agent *conn, id uint64, answer proto.Probed) {
	if open := p.open[id]; open != nil {
		open.answers[agent] = answer
		if len(open.answers) == open.awaited {
			open.done()
		}
	}
}

// snapshot is the job at one moment.
type snapshot struct {
	status.Status
	answers map[*conn]proto.Probed
}

func (s snapshot) any(holds func(proto.Probed) bool) bool {
	for _, answer := range s.answers {
		if holds(answer) {
			return true
		}
	}
	return false
}

// public leaves out what only the diagnosis needed.
func (s snapshot) public() status.Status {
	for i := range s.Ranks {
		s.Ranks[i].Crash = nil
	}
	return s.Status
}

// inspect looks at the job, and calls then when the agents have answered or have had their time. With only, it asks
// that agent alone.
func (l *Leader) inspect(depth proto.Depth, only *conn, then func(snapshot)) {
	l.inspectWith(proto.Probe{Depth: depth, Collectives: depth == proto.Stacks}, only, then)
}

func (l *Leader) inspectWith(message proto.Probe, only *conn, then func(snapshot)) {
	depth := message.Depth
	if depth == proto.Leader || l.attempt.began.IsZero() {
		then(l.snapshot(nil, nil))
		return
	}
	shares := slices.DeleteFunc(slices.Clone(l.plan.Shares), func(share job.Share) bool {
		return only != nil && l.agents[share.Node.Index] != only
	})
	timeout := probeTimeout
	if store := l.attempt.services.Store; store != nil && store.Requests() == 0 {
		message.Library = store.Library
	} else if len(l.attempt.frameworkWaits()) > 0 {
		message.Port = store.Port
	}
	if depth == proto.Stacks {
		timeout = stacksTimeout
	}
	l.probe(message, shares, timeout, func(answers map[*conn]proto.Probed) { then(l.snapshot(answers, shares)) })
}

// probe asks the agents of some shares, and passes on the answers that come in time.
func (l *Leader) probe(message proto.Probe, shares []job.Share, timeout time.Duration, then func(map[*conn]proto.Probed)) {
	l.probes.last++
	id, p := l.probes.last, &probe{answers: map[*conn]proto.Probed{}}
	for _, share := range shares {
		if agent := l.agents[share.Node.Index]; agent != nil {
			p.awaited++
			agent.send(wire.Frame{Message: message, Call: id})
		}
	}
	p.done = func() {
		if l.probes.open[id] != nil {
			delete(l.probes.open, id)
			then(p.answers)
		}
	}
	l.probes.open[id] = p
	l.loop.After(timeout, p.done)
}

func (l *Leader) snapshot(answers map[*conn]proto.Probed, shares []job.Share) snapshot {
	a := l.attempt
	s := snapshot{answers: answers, Status: status.Status{
		Version: 1, Job: l.Job, Name: l.Spec.Name, Mode: l.Spec.Mode, Age: status.Since(l.started),
		Attempt: a.view.Attempt, Recoveries: l.recoveries, Nodes: len(l.agents), Size: l.plan.Size, Ranks: []status.Rank{},
	}}
	waits, frameworkWaits := a.waits(), a.frameworkWaits()
	var records diagnose.Records
	for _, share := range shares {
		answer, answered := answers[l.agents[share.Node.Index]]
		records.Positions, records.Ranks = append(records.Positions, answer.Records.Positions...), append(records.Ranks, answer.Records.Ranks...)
		for _, w := range frameworkWaits {
			if rank, ours := answer.Connections[int(w.Peer.Port())]; ours && waits[rank] == nil {
				waits[rank] = a.describe(w)
			}
		}
		for i, rank := range share.Ranks() {
			r := status.Rank{Rank: rank, State: status.Unreachable}
			if answered && len(answer.Ranks) == share.Count {
				r = answer.Ranks[i]
			} else if at := slices.IndexFunc(a.gone, func(e proto.Error) bool { return e.Rank == rank }); answered && at >= 0 {
				r.State, r.ExitCode = status.Exited, new(a.gone[at].ExitCode)
			} else if answered { // it is not the agent's child, or not yet
				r.State = status.Running
			}
			r.Host, r.Wait, r.Task = share.Node.Host, waits[rank], l.taskOf(rank).Name
			s.Ranks = append(s.Ranks, r)
		}
	}
	diagnose.Apply(s.Ranks, records)
	s.Diagnosis, _ = diagnose.Stall(s.Ranks)
	s.Healthy = !slices.ContainsFunc(a.gone, func(e proto.Error) bool { return e.ExitCode != 0 })
	s.Ready = s.Healthy && !a.began.IsZero() && a.interrupted == nil
	if l.pool != nil {
		summary := l.pool.Summary()
		s.Pool = &status.Pool{Unfinished: summary.Unfinished, Submitted: summary.Submitted, Failed: summary.Failed}
		s.Healthy, s.Ready = !summary.Broken, summary.Ready
		if summary.Broken || !diagnose.Unresponsive(s.Ranks) {
			s.Diagnosis = cmp.Or(summary.Remark, s.Diagnosis)
		}
	}
	if slow := diagnose.Stragglers(s.Ranks); slow != "" {
		s.Diagnosis += "; " + slow
	}
	s.Diagnosis = cmp.Or(l.lifecycle.Awaited(), s.Diagnosis)
	l.breakpoints.describe(&s.Status)
	return s
}
