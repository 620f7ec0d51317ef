package lifecycle

import (
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
)

// What the end of an attempt means, for each kind of role.

func (m *Machine) programEnded(r *role) {
	v := r.evidence.Verdict()
	if r.cause != nil {
		v = *r.cause
	}
	switch {
	case r.growing && v.ExitCode == 0:
		r.wanted = true
		r.free++
	case v.ExitCode == 0 || m.outcome != nil:
	case r.cause == nil && slices.ContainsFunc(m.active(job.Driver), func(d *role) bool { return d.evidence.Precedes(r.evidence) }):
	case m.final || !r.hasBudget() && r.target == r.view.Attempt: // a recovery that never began has paid for this
		m.decide(v)
	default:
		m.record(r, v)
		r.wanted = true
		lines := slices.Clip(v.Lines)
		if r.whyRestart != "" {
			lines = append(lines, "no rank keeps its state, as "+r.whyRestart)
		}
		m.do(job.Notice{Lines: append(lines, fmt.Sprintf("restarting (%d of %d)", r.view.Attempt+1-r.free, r.MaxRestarts))})
		m.blameNode(v)
	}
}

func (m *Machine) record(r *role, v job.Verdict) {
	v.Attempt = r.view.Attempt
	m.do(job.Record{Verdict: v})
}

// revokeSuccess takes back a driver's success if tasks that it left behind are lost, since it is not there to be told.
func (m *Machine) revokeSuccess(cause job.Verdict) {
	if m.gang.draining && m.outcome.ExitCode == 0 && m.spec.HasDriver() {
		m.outcome = &cause
	}
}

func (m *Machine) driverEnded(r *role) {
	v := r.evidence.DriverVerdict(m.gang.cause)
	if v.ExitCode != 0 && (!m.gang.failed() || r.evidence.Precedes(m.gang.evidence)) {
		m.decide(v)
	}
	next := slices.IndexFunc(m.roles, func(other *role) bool { return other.After == r.Name })
	switch {
	case m.final:
	case m.gang.Kind == job.Workers:
		m.decide(v)
		if v.ExitCode == 0 {
			m.drain(m.gang, time.Time{})
		} else if v.Culprit.Signal == 0 {
			m.drain(m.gang, m.now.Add(m.spec.FailGrace))
		}
	case next >= 0 && m.gang.phase == running:
		m.becomeRunning(m.roles[next])
	case v.ExitCode != 0:
		m.finalize()
	}
}

// drain lets a pool finish its tasks, for good if there is no deadline.
func (m *Machine) drain(r *role, by time.Time) {
	r.draining, r.drainBy = true, by
	m.do(job.Drain{Role: r.Name})
}

func (r *role) stopDraining() { r.draining, r.drainBy = false, time.Time{} }
