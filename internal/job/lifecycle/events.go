package job

import (
	"fmt"
	"slices"
	"syscall"
	"time"
)

// How the machine answers the events that need a decision.

func (m *Machine) ready(rank int) {
	if m.phase != running || !m.unready[rank] {
		return
	}
	if delete(m.unready, rank); len(m.unready) == 0 {
		m.startBy = time.Time{}
		m.do(Serving{})
	}
}

func (m *Machine) exited(exit Exit) {
	if exit.Rank == Driver || exit.Rank == Epilogue {
		m.driverExited(exit)
		return
	}
	if m.phase == joining { // one of a Join gave up before the others came
		delete(m.nodes, exit.Rank)
		if exit.Rank == 0 {
			m.decide(hostLeft())
		}
		return
	}
	if !m.ranks.add(exit, m.now) {
		return
	}
	if exit.Rank >= 0 {
		m.do(Gone{exit})
	}
	switch {
	case m.spec.Mode == Join:
		if exit.Rank == 0 {
			m.decide(hostLeft())
			m.end()
		}
	case m.phase != running:
	case exit.Rank >= 0 && (m.spec.Mode.Pool() || m.driverRuns && !m.inEpilogue): // it was there to serve
		m.ranks.need(exit.Rank)
		m.settle()
	case exit.Failed():
		m.settle()
	case exit.Unfinalized && m.ranks.live > 0: // its peers in MPI would wait for ever
		m.ranks.need(exit.Rank)
		m.settle()
	}
}

func hostLeft() Verdict {
	return Verdict{Reason: ReasonOK, Culprit: &Exit{}, Lines: []string{"lost rank 0, which hosted the meeting point and has left"}}
}

func (m *Machine) driverExited(exit Exit) {
	m.driverRuns = false
	if !m.spec.Mode.Pool() {
		m.clientExited(exit)
		return
	}
	if m.outcome != nil {
		return
	}
	m.decide(driverVerdict(exit, m.plan, m.broken))
	switch {
	case exit.Signal != 0:
	case exit.Failed():
		m.drain(m.now.Add(m.spec.FailGrace))
	default:
		m.drain(time.Time{})
	}
}

// clientExited follows the end of a driver, or its epilogue, whose ranks run a program of their own.
func (m *Machine) clientExited(exit Exit) {
	if exit.Failed() && !exit.Stopped && !m.ranks.provenFailure() {
		m.decide(driverVerdict(exit, m.plan, nil))
	}
	switch {
	case m.phase != running:
	case m.final || m.inEpilogue && exit.Failed():
		m.stop(Signal{Signal: syscall.SIGTERM}, m.spec.FailGrace)
	case !m.inEpilogue:
		m.driverRuns, m.inEpilogue, m.epilogueBy = true, true, m.now.Add(m.spec.EpilogueTimeout)
		m.do(StartDriver{Epilogue: true})
	}
}

func (m *Machine) lost(e Lost) {
	node, member := m.nodes[e.Node]
	if !member {
		return
	}
	if m.spec.Mode == Join {
		m.exited(Exit{Rank: e.Node, Lost: true})
		return
	}
	delete(m.nodes, e.Node)
	delete(m.dirty, e.Node)
	if m.phase == joining { // it may come again, as a Pod does
		m.do(Notice{[]string{fmt.Sprintf("node %d (%s) left before the job began: %s", node.Index, node.Host, e.Why)}})
		return
	}
	share := m.plan.Shares[slices.IndexFunc(m.plan.Shares, func(s Share) bool { return s.Node.Index == e.Node })]
	failedBefore := m.failedAlready()
	for _, rank := range share.Ranks() {
		if exit := (Exit{Rank: rank, Lost: true}); m.ranks.add(exit, m.now) {
			m.do(Gone{exit})
		}
	}
	switch v := nodeLostVerdict(share, e.Why); {
	case m.spec.MinNodes > 0 && len(m.nodes) >= m.spec.MinNodes && m.attempt < m.spec.MaxRestarts:
		m.cause = &v
		m.stop(Signal{Signal: syscall.SIGTERM}, m.spec.FailGrace)
	case failedBefore:
		m.final = true
	default:
		m.fail(v)
	}
}

func (m *Machine) gotSignal(e Signalled) {
	if e.Again {
		m.kill()
		return
	}
	if last, seen := m.signalled[e.Signal]; seen && m.now.Sub(last) < mergeTime {
		return
	}
	m.signalled[e.Signal] = m.now
	if e.Signal == syscall.SIGUSR1 || e.Signal == syscall.SIGUSR2 {
		if m.driverRuns {
			m.do(Signal{Signal: e.Signal, Driver: true})
		} else if m.phase == running {
			m.do(Signal{Signal: e.Signal})
		}
		return
	}
	if m.final {
		return
	}
	if m.draining { // the driver's success does not cover tasks that are cut short
		m.outcome, m.draining, m.drainBy = nil, false, time.Time{}
	}
	// An engine may signal the ranks too, and their deaths can be known before the signal is.
	if m.spec.Mode != Run || !m.ranks.failedOtherThanBy(e.Signal) && !m.timedOut() {
		m.decide(SignalVerdict(e.Signal))
	}
	pass := e.Signal
	if pass == syscall.SIGPIPE { // our own output is closed; most programs ignore that signal
		pass = syscall.SIGTERM
	}
	if m.driverRuns { // it may need the ranks to save its work
		m.stopDriver(pass, m.spec.Grace)
	} else {
		m.stop(Signal{Signal: pass}, m.spec.Grace)
	}
	m.final = true
}

func (m *Machine) stopAsked(now bool) {
	if m.spec.Mode != Serve {
		m.gotSignal(Signalled{Signal: syscall.SIGTERM})
	} else if m.outcome == nil {
		m.decide(Verdict{Reason: ReasonOK})
		m.drain(m.now.Add(m.spec.Grace))
	}
	if now {
		m.kill()
	}
}

func (m *Machine) hung(v Verdict) {
	switch {
	case m.phase != running:
	case m.spec.Mode.Pool() || m.driverRuns:
		m.fail(v)
	default:
		m.cause = &v
		m.stop(Signal{Signal: syscall.SIGTERM}, m.spec.FailGrace)
	}
}
