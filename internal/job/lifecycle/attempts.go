package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
)

// What the end of an attempt means, for each kind of role.

func (m *Machine) programEnded(r *role) {
	v := r.verdict()
	switch {
	case r.growing && v.ExitCode == 0:
		r.wanted = true
		r.free++
	case v.ExitCode == 0 && !m.ending():
		m.succeeded(r, v)
	case v.ExitCode == 0 || m.outcome != nil || r.cause == nil && m.failedSooner(r):
	case m.final || !r.mayRestart():
		m.decide(v)
		m.windDown()
	default:
		m.record(r, v)
		r.wanted = true
		lines := slices.Clip(v.Lines)
		if r.whyRestart != "" {
			lines = append(lines, "no rank keeps its state, as "+r.whyRestart)
		}
		m.do(job.Notice{Lines: append(lines, job.About(r.Name, fmt.Sprintf("restarting (%d of %d)", r.view.Attempt+1-r.free, r.MaxRestarts)))})
		m.blameNode(r, v)
	}
}

func (m *Machine) succeeded(r *role, v job.Verdict) {
	r.finished = true
	if len(m.gangs) > 1 {
		m.record(r, v)
		m.do(job.Finished{Role: r.Name})
	}
	if r.Name == m.spec.Until && !m.failing() {
		m.decide(v)
		m.windDown()
	}
}

// endsJob reports whether the role's present attempt ends the job if it has failed.
func (r *role) endsJob() bool {
	return r.phase != idle && (r.Kind == job.Driver || r.Kind == job.Program && !r.mayRestart())
}

// failing reports whether a gang has failed beyond its budget, and so is about to end the job. No success may hide that.
func (m *Machine) failing() bool {
	return slices.ContainsFunc(m.gangs, func(r *role) bool { return r.failed() && r.endsJob() })
}

// failedSooner reports whether another role is on its way to ending the job, for a cause that came before this one's.
func (m *Machine) failedSooner(r *role) bool {
	return slices.ContainsFunc(m.roles, func(other *role) bool {
		return other != r && other.endsJob() && other.evidence.Precedes(r.evidence)
	})
}

// awaitsCause reports whether a gang that would end the job has only lost a peer, which may be of a gang that is yet to
// end: with a failure, which is then the first cause, or with the success that --until waits for.
func (m *Machine) awaitsCause(r *role) bool {
	if r.causeBy.IsZero() || !r.endsJob() || r.evidence.Proven() || m.ending() {
		return false
	}
	return slices.ContainsFunc(m.gangs, func(other *role) bool {
		return other != r && (other.endsJob() && !other.evidence.Troubled() || other.Name == m.spec.Until && other.phase != idle)
	})
}

func (m *Machine) record(r *role, v job.Verdict) {
	v.Attempt, r.recorded = r.view.Attempt, r.view.Attempt
	m.do(job.Record{Verdict: v})
}

// revokeSuccess takes back a driver's success if tasks that it left behind are lost, since it is not there to be told.
func (m *Machine) revokeSuccess(cause job.Verdict) {
	if m.draining() && m.outcome.ExitCode == 0 && m.spec.HasDriver() {
		m.outcome = &cause
	}
}

func (m *Machine) driverEnded(r *role) {
	var broken *job.Verdict
	preceded, served := false, (*role)(nil)
	for _, g := range m.gangs {
		if g.Kind == job.Workers || g.Serves != "" {
			broken = cmp.Or(broken, g.cause)
		}
		if g.Serves != "" {
			served = g
		}
		preceded = preceded || g.failed() && g.endsJob() && !r.evidence.Precedes(g.evidence)
	}
	v := r.evidence.DriverVerdict(broken)
	if v.ExitCode != 0 && !preceded {
		m.decide(v)
	}
	next := slices.IndexFunc(m.roles, func(other *role) bool { return other.After == r.Name })
	switch {
	case m.final:
	case served == nil && (preceded || v.ExitCode == 0 && m.failing()):
		m.finalize()
	case served == nil:
		m.decide(v)
		if v.ExitCode == 0 {
			m.drain(time.Time{})
		} else if v.Culprit.Signal == 0 {
			m.drain(m.now.Add(m.spec.FailGrace))
		}
	case next >= 0 && served.phase == running:
		m.becomeRunning(m.roles[next])
	case v.ExitCode != 0:
		m.finalize()
	}
}

// drain lets the pools finish their tasks, for good if there is no deadline.
func (m *Machine) drain(by time.Time) {
	for _, r := range m.pools() {
		r.draining, r.drainBy = true, by
		m.do(job.Drain{Role: r.Name})
	}
}

func (r *role) stopDraining() { r.draining, r.drainBy = false, time.Time{} }
