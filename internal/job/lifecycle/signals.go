package lifecycle

import (
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

// mergeTime: engines signal every agent, so repeats this close are one signal.
const mergeTime = time.Second

func (m *Machine) gotSignal(e job.Signalled) {
	if e.Again {
		m.endGrace()
		return
	}
	if last, seen := m.signalled[e.Signal]; seen && m.now.Sub(last) < mergeTime {
		return
	}
	m.signalled[e.Signal] = m.now
	switch {
	case e.Signal == syscall.SIGUSR1 || e.Signal == syscall.SIGUSR2:
		for _, r := range m.recipients() {
			if r.phase == running || r.phase == recovering {
				m.do(job.Signal{Role: r.Name, Signal: e.Signal})
			}
		}
	case m.graceEnds.IsZero():
		m.beginGrace(e.Signal)
	}
}

// recipients are the roles that get a signal to muster. While a driver runs, the ranks do not: it may need them in
// order to save its work.
func (m *Machine) recipients() []*role {
	if m.driven() {
		return m.active(job.Driver)
	}
	return slices.Concat(m.gangs, m.active(job.Spawned))
}

// beginGrace ends the job on a signal, which is the verdict unless a failure came first.
func (m *Machine) beginGrace(signal syscall.Signal) {
	failedBefore := slices.ContainsFunc(m.roles, func(r *role) bool {
		counts := r.answersForItself() && (r.phase != idle || r.Kind == job.Driver)
		return counts && (r.cause != nil || r.evidence.FailedBefore(signal, m.now))
	})
	if !failedBefore {
		// A success does not cover tasks that are cut short, and a driver may have died of this very signal.
		if m.outcome != nil && (m.draining() && m.outcome.ExitCode == 0 || m.outcome.Reason == job.ReasonDriver) {
			m.outcome = nil
		}
		failedBefore = m.outcome != nil
		m.decide(diagnose.Signalled(signal))
	}
	m.finalize()
	m.graceEnds = m.now.Add(m.spec.Grace)
	for _, r := range m.roles {
		r.stopDraining()
		// Processes that were stopped for a failure keep their shorter grace, unless that failure was the signal's doing.
		keep := failedBefore && !r.killAt.IsZero() && r.killAt.Before(m.graceEnds)
		if r.phase != idle && r.giveUpAt.IsZero() && !keep {
			r.killAt = m.graceEnds
		}
	}
	if signal == syscall.SIGPIPE { // our own output is closed; most programs ignore that signal
		signal = syscall.SIGTERM
	}
	for _, r := range m.recipients() {
		m.stop(r, signal)
	}
}

func (m *Machine) endGrace() {
	m.killAll()
	m.do(job.Hurry{})
}

func (m *Machine) killAll() {
	for _, r := range slices.Backward(m.roles) {
		m.kill(r)
	}
}

func (m *Machine) stopAsked(now bool) {
	if len(m.pools()) == 0 || m.spec.HasDriver() {
		m.gotSignal(job.Signalled{Signal: syscall.SIGTERM})
	} else if m.outcome == nil && !m.failing() { // this is how a served pool is meant to end
		m.decide(job.Verdict{Reason: job.ReasonOK})
		m.drain(m.now.Add(m.spec.Grace))
		m.hurryAt = m.now.Add(m.spec.Grace + m.spec.FailGrace)
	}
	if now {
		m.killAll()
	}
}
