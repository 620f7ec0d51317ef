package leader

import (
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
		case m.attempt != a || !m.lifecycle.Running():
		case w.moved || m.breakpoints.holding() || m.pool != nil && m.pool.Summary().Unfinished == 0:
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

func (m *stallMonitor) hung(a *attempt, s snapshot) {
	sign := "progress"
	if a.watchdog.heartbeats {
		sign = "heartbeat"
	}
	switch {
	case m.attempt != a || !m.lifecycle.Running():
	case a.watchdog.moved || m.breakpoints.holding(): // while the stacks were taken
		m.watchForHang(a)
	default:
		m.step(job.Hung{Role: a.view.Role, Verdict: diagnose.Hang(s.Status, a.view, sign, m.Spec.HangTimeout)})
	}
}
