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

// snapshot is a gang at one moment.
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

// inspectJob looks at every gang.
func (l *Leader) inspectJob(message proto.Probe, only *conn, then func(status.Status)) {
	gangs := slices.Clone(l.gangs)
	parts, left := make([]status.Status, len(gangs)), len(gangs)
	for i, g := range gangs {
		g.inspectWith(message, only, func(s snapshot) {
			parts[i] = s.public()
			left--
			if left == 0 {
				then(status.Combine(namesOf(gangs), parts))
			}
		})
	}
}

// inspect looks at the gang, and calls then when the agents have answered or have had their time. With only, it asks
// that agent alone.
func (g *gang) inspect(depth proto.Depth, only *conn, then func(snapshot)) {
	g.inspectWith(proto.Probe{Depth: depth, Collectives: depth == proto.Stacks}, only, then)
}

func (g *gang) inspectWith(message proto.Probe, only *conn, then func(snapshot)) {
	depth := message.Depth
	if depth == proto.Leader || g.attempt.began.IsZero() {
		then(g.snapshot(nil, nil))
		return
	}
	shares := slices.DeleteFunc(slices.Clone(g.plan.Shares), func(share job.Share) bool {
		return only != nil && g.agents[share.Node.Index] != only
	})
	timeout := probeTimeout
	if store := g.attempt.services.Store; store != nil && store.Requests() == 0 {
		message.Library = store.Library
	} else if len(g.attempt.frameworkWaits()) > 0 {
		message.Port = store.Port
	}
	if depth == proto.Stacks {
		timeout = stacksTimeout
	}
	g.probe(message, shares, timeout, func(answers map[*conn]proto.Probed) { then(g.snapshot(answers, shares)) })
}

// probe asks the agents of some shares, and passes on the answers that come in time.
func (g *gang) probe(message proto.Probe, shares []job.Share, timeout time.Duration, then func(map[*conn]proto.Probed)) {
	g.probes.last++
	message.Role = g.role.Name
	id, p := g.probes.last, &probe{answers: map[*conn]proto.Probed{}}
	for _, share := range shares {
		if agent := g.agents[share.Node.Index]; agent != nil {
			p.awaited++
			agent.send(wire.Frame{Message: message, Call: id})
		}
	}
	p.done = func() {
		if g.probes.open[id] != nil {
			delete(g.probes.open, id)
			then(p.answers)
		}
	}
	g.probes.open[id] = p
	g.loop.After(timeout, p.done)
}

func (g *gang) snapshot(answers map[*conn]proto.Probed, shares []job.Share) snapshot {
	a := g.attempt
	s := snapshot{answers: answers, Status: status.Status{
		Version: 1, Job: g.Job, Name: g.Spec.Name, Mode: g.Spec.Mode, Age: status.Since(g.started),
		Attempt: a.view.Attempt, Recoveries: g.recoveries, Nodes: len(g.agents), Size: g.plan.Size, Ranks: []status.Rank{},
	}}
	waits, frameworkWaits := g.waits(), a.frameworkWaits()
	var records diagnose.Records
	for _, share := range shares {
		answer, answered := answers[g.agents[share.Node.Index]]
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
			r.Role = job.Shown(g.role.Name)
			r.Host, r.Wait = share.Node.Host, waits[rank]
			if g.pool != nil {
				r.Task, _ = g.pool.Doing(rank)
			}
			s.Ranks = append(s.Ranks, r)
		}
	}
	diagnose.Apply(s.Ranks, records)
	s.Diagnosis, _ = diagnose.Stall(s.Ranks)
	s.Healthy = !slices.ContainsFunc(a.gone, func(e proto.Error) bool { return e.ExitCode != 0 })
	s.Ready = s.Healthy && !a.began.IsZero() && a.interrupted == nil
	if g.pool != nil {
		summary := g.pool.Summary()
		s.Pool = &status.Pool{Unfinished: summary.Unfinished, Submitted: summary.Submitted, Failed: summary.Failed}
		s.Healthy, s.Ready = !summary.Broken, summary.Ready
		if summary.Broken || !diagnose.Unresponsive(s.Ranks) {
			s.Diagnosis = cmp.Or(summary.Remark, s.Diagnosis)
		}
	}
	if slow := diagnose.Stragglers(s.Ranks); slow != "" {
		s.Diagnosis += "; " + slow
	}
	if g.finished {
		s.Diagnosis = "it has finished"
	}
	s.Diagnosis = cmp.Or(g.awaited(), s.Diagnosis)
	g.breakpoints.describe(&s.Status)
	return s
}
