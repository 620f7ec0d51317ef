package leader

import (
	"slices"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// watchdog ends an attempt that makes no progress for the hang timeout.
type watchdog struct {
	stalled    time.Duration
	moved      bool // since the last look
	heartbeats bool // the program sends them, so nothing else of its counts
}

// advanced notes a barrier or a collective that was passed.
func (w *watchdog) advanced() { w.moved = w.moved || !w.heartbeats }

// watchForHang adds up intervals rather than reading the clock, so time that the job spends suspended does not count.
func (m *stallMonitor) watchForHang(a *attempt) {
	w, interval := &a.watchdog, min(max(m.Spec.HangTimeout/10, 300*time.Millisecond), 10*time.Second)
	judge := func(progress bool) {
		w.stalled += interval
		if parent := m.parent(); parent != nil { // they wait for each other, so the progress of either counts for both
			parent.attempt.watchdog.heartbeats = parent.attempt.watchdog.heartbeats || w.heartbeats
			if w.moved || progress && !parent.attempt.watchdog.heartbeats {
				parent.attempt.watchdog.moved = true
			}
			progress = true
		}
		if progress || w.moved {
			w.stalled, w.moved = 0, false
		}
		if w.stalled < m.Spec.HangTimeout {
			m.watchForHang(a)
		} else {
			m.inspect(proto.Stacks, nil, func(s snapshot) { m.hung(a, s) })
		}
	}
	m.loop.After(interval, func() {
		switch {
		case m.attempt != a || !m.running():
		case w.moved || m.atBreakpoint() || m.waitsForOtherRole() || m.pool != nil && m.pool.Summary().Unfinished == 0:
			judge(true)
		case w.heartbeats:
			m.inspect(proto.Processes, nil, func(s snapshot) { judge(s.any(func(p proto.Probed) bool { return p.Suspended })) })
		default:
			m.inspect(proto.Spinning, nil, func(s snapshot) {
				judge(s.any(func(p proto.Probed) bool {
					return p.Transfers || p.Suspended || p.SinceCollective != nil && p.SinceCollective.Duration() < max(2*interval, time.Second)
				}) || diagnose.Progress(s.Ranks, 2*interval))
			})
		}
	})
}

// waitsForOtherRole reports whether the gang stands still for another that does not wait for a third. It is then for
// that one's watchdog to judge. Where roles wait for each other, it is for one that has a rank which waits for nothing.
func (g *gang) waitsForOtherRole() bool {
	if len(g.gangs) == 1 || !g.blockedFromOutside() {
		return false
	}
	return g.otherRoleIsActive() || !g.hasFreeRank() && slices.ContainsFunc(g.gangs, (*gang).hasFreeRank)
}

// hasFreeRank reports whether a live rank is in no wait that the leader knows of.
func (g *gang) hasFreeRank() bool { return len(g.waits()) < g.attempt.view.Size-len(g.attempt.gone) }

func (g *gang) otherRoleIsActive() bool {
	return slices.ContainsFunc(g.gangs, func(other *gang) bool {
		return other != g && !other.finished && !other.blockedFromOutside()
	})
}

// blockedFromOutside reports whether a rank waits for another role, and every rank that is waited for is itself waiting.
func (g *gang) blockedFromOutside() (blocked bool) {
	waits := g.waits()
	for b := range g.bridges {
		if slices.ContainsFunc(b.awaited(), func(p place) bool { return p.gang == g && waits[p.rank] == nil }) {
			return false
		}
	}
	for _, w := range waits {
		if slices.ContainsFunc(w.Missing, func(rank int) bool { return waits[rank] == nil }) {
			return false
		}
		blocked = blocked || w.Outside
	}
	return blocked
}

func (m *stallMonitor) hung(a *attempt, s snapshot) {
	sign := "progress"
	if a.watchdog.heartbeats {
		sign = "heartbeat"
	}
	switch {
	case m.attempt != a || !m.running():
	case a.watchdog.moved || m.atBreakpoint(): // while the stacks were taken
		m.watchForHang(a)
	default:
		m.step(job.Hung{Role: a.view.Role, Verdict: diagnose.Hang(s.Status, a.view, sign, m.Spec.HangTimeout)})
	}
}
