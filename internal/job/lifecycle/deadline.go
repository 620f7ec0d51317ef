package job

import (
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"
)

// What the machine waits for, and what it does when that takes too long.

// Deadline says when the machine wants a Tick; the zero time means never.
func (m *Machine) Deadline() (next time.Time) {
	for _, t := range []time.Time{m.lastCall, m.startBy, m.settleBy, m.drainBy, m.epilogueBy, m.killAt, m.giveUpAt} {
		if !t.IsZero() && (next.IsZero() || t.Before(next)) {
			next = t
		}
	}
	return next
}

func (m *Machine) tick() {
	due := func(t *time.Time) bool {
		if t.IsZero() || t.After(m.now) {
			return false
		}
		*t = time.Time{}
		return true
	}
	due(&m.settleBy)
	if due(&m.lastCall) && m.phase == joining && len(m.nodes) >= m.spec.MinNodes {
		m.begin()
	}
	if due(&m.epilogueBy) {
		m.fail(Failure(ExitTimeout, fmt.Errorf("the ranks had not shut down %s after the driver ended", m.spec.EpilogueTimeout)))
	}
	if due(&m.drainBy) {
		m.draining = false
	}
	if due(&m.startBy) {
		if m.phase == joining {
			m.decide(Verdict{ExitCode: ExitTimeout, Reason: ReasonTimeout, Lines: []string{
				fmt.Sprintf("gave up after %s: %s", m.spec.StartTimeout, m.Awaited()),
			}, Missing: m.Absent()})
		} else {
			m.ranks.late = slices.Sorted(maps.Keys(m.unready))
			m.stop(Signal{Signal: syscall.SIGTERM}, m.spec.FailGrace)
		}
	}
	if due(&m.killAt) {
		m.kill()
	}
	if due(&m.giveUpAt) && (m.phase == stopping || m.driverRuns && m.outcome != nil) {
		m.abandon()
	}
}

// abandon ends the job although some of its processes will not die.
func (m *Machine) abandon() {
	m.decide(m.ranks.verdict(m.plan))
	who := Who(Driver)
	if m.ranks.live > 0 {
		who = m.ranks.running().Named()
	}
	if m.outcome.ExitCode == 0 {
		m.outcome.ExitCode, m.outcome.Reason = ExitInternal, ReasonInternal
	}
	m.outcome.Lines = append(m.outcome.Lines, who+" outlived SIGKILL, stuck in the kernel")
	m.end()
}

// Absent lists the nodes that have not joined.
func (m *Machine) Absent() RankSet {
	return RanksWhere(m.spec.Nodes, func(index int) bool { _, here := m.nodes[index]; return !here })
}

// Awaited says what the job is waiting for in order to start, or nothing once it has.
func (m *Machine) Awaited() string {
	switch {
	case m.phase == joining && m.spec.Mode == Join:
		return fmt.Sprintf("%s of %d %s not joined", m.Absent().Named(), m.spec.Nodes, m.Absent().Agree("has", "have"))
	case m.phase == joining:
		absent := m.Absent()
		return fmt.Sprintf("%s %s of %d %s not joined", absent.Agree("node", "nodes"), absent, m.spec.Nodes,
			absent.Agree("has", "have"))
	case m.phase == running && len(m.unready) > 0:
		unready := RankSet(slices.Sorted(maps.Keys(m.unready)))
		return fmt.Sprintf("%s %s still starting", unready.Named(), unready.Agree("is", "are"))
	}
	return ""
}

// Running reports whether the ranks have started, and nothing has begun to end them.
func (m *Machine) Running() bool { return m.phase == running }
