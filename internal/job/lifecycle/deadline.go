package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
)

// Deadline says when the machine wants a Tick; the zero time means never.
func (m *Machine) Deadline() time.Time {
	all := []time.Time{m.lastCall, m.joinBy, m.replaceBy, m.shutdownBy, m.graceEnds, m.hurryAt}
	if p := m.predecessor; p != nil {
		all = append(all, p.killedBy, p.stoppedBy, p.majorityBy)
	}
	for _, r := range m.roles {
		all = append(all, r.readyBy, r.settleBy, r.causeBy, r.inspectBy, r.explainBy, r.backBy, r.drainBy, r.killAt, r.giveUpAt)
	}
	all = slices.DeleteFunc(all, time.Time.IsZero)
	if len(all) == 0 || m.stage == ended {
		return time.Time{}
	}
	return slices.MinFunc(all, time.Time.Compare)
}

// expire clears a deadline that has come, and reports whether it did.
func (m *Machine) expire(deadline *time.Time) bool {
	if deadline.IsZero() || deadline.After(m.now) {
		return false
	}
	*deadline = time.Time{}
	return true
}

func (m *Machine) tick() {
	if p := m.predecessor; p != nil { // advanceSuccession acts on these
		for _, deadline := range []*time.Time{&p.killedBy, &p.stoppedBy, &p.majorityBy, &m.joinBy, &m.lastCall} {
			m.expire(deadline)
		}
	}
	switch {
	case !m.expire(&m.lastCall):
	case m.stage == begun:
		m.grow()
	case len(m.nodes) >= m.enoughNodes():
		m.becomeBegun()
	}
	if m.expire(&m.replaceBy) {
		m.gaveUpReplacing()
	}
	if m.expire(&m.joinBy) {
		v := job.Failure(job.ExitTimeout, fmt.Errorf("gave up after %s: %s", m.spec.StartTimeout, m.Awaited(m.gangs[0].Name)))
		v.Missing = m.Absent()
		m.decide(v)
	}
	if m.expire(&m.shutdownBy) {
		timeout := slices.MaxFunc(m.roles, func(a, b *role) int { return int(a.ShutdownTimeout - b.ShutdownTimeout) }).ShutdownTimeout
		m.fail(job.Failure(job.ExitTimeout, fmt.Errorf("the ranks had not shut down %s after the driver ended", timeout)))
	}
	if m.expire(&m.graceEnds) {
		m.endGrace()
	}
	if m.expire(&m.hurryAt) {
		m.do(job.Hurry{})
	}
	for _, r := range m.roles {
		m.expire(&r.settleBy)
		m.expire(&r.causeBy)
		m.expire(&r.inspectBy)
		if m.expire(&r.drainBy) {
			r.stopDraining()
		}
		if m.expire(&r.readyBy) {
			m.startTimedOut(r)
		}
		if m.expire(&r.explainBy) {
			m.unexplained(r)
		}
		if m.expire(&r.backBy) {
			m.replaceLaggards(r)
		}
		if m.expire(&r.killAt) {
			m.kill(r)
		}
		if m.expire(&r.giveUpAt) && r.phase == stopping {
			m.abandon(r)
			return
		}
	}
}

// abandon ends the job although some of a role's processes will not die.
func (m *Machine) abandon(r *role) {
	gang := m.gangs[0]
	if r.IsGang() {
		gang = m.parentOf(r)
	} else if r.Kind == job.Sidecar {
		gang = m.role(r.Serves)
	}
	m.decide(*cmp.Or(gang.cause, new(gang.verdict())))
	who := r.evidence.Running().NamedIn(r.Name)
	if !r.IsGang() {
		who = r.view.Process(job.Nobody).Name()
	}
	if m.outcome.ExitCode == 0 {
		m.outcome.ExitCode, m.outcome.Reason = job.ExitInternal, job.ReasonInternal
	}
	m.outcome.Lines = append(slices.Clip(m.outcome.Lines), who+" outlived SIGKILL, stuck in the kernel")
	m.becomeEnded()
}
