package leader

import (
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire/proto"
)

// mostStackLines keeps a job whose ranks all differ from flooding the log.
const mostStackLines = 400

// watchdog ends an attempt that makes no progress for the hang timeout.
type watchdog struct {
	stalled time.Duration
	moved   bool // since the last look, the leader saw a heartbeat, a finished task or a passed barrier
	beats   bool // the program sends heartbeats, so nothing else of its counts
}

func (l *Leader) watchInterval() time.Duration {
	return min(max(l.Spec.HangTimeout/10, 300*time.Millisecond), 10*time.Second)
}

// watchForHang adds up intervals rather than reading the clock, so time that the job spends suspended does not count.
func (l *Leader) watchForHang(a *attempt) {
	w, interval := &a.watchdog, l.watchInterval()
	judge := func(progress bool) {
		if w.stalled += interval; progress || w.moved {
			w.stalled, w.moved = 0, false
		}
		if w.stalled < l.Spec.HangTimeout {
			l.watchForHang(a)
		} else {
			l.inspect(proto.Stacks, nil, func(s sight) { l.hung(a, s) })
		}
	}
	l.loop.After(interval, func() {
		switch idle := l.Spec.Mode.Pool() && len(l.pool.tasks) == 0; {
		case l.attempt != a || !l.machine.Running():
		case idle || w.moved:
			judge(true)
		case w.beats:
			l.inspect(proto.Processes, nil, func(s sight) { judge(s.any(func(p proto.Probed) bool { return p.Suspended })) })
		default:
			l.inspect(proto.Spinning, nil, func(s sight) { judge(s.progress(interval)) })
		}
	})
}

func (s sight) any(holds func(proto.Probed) bool) bool {
	for _, answer := range s.answers {
		if holds(answer) {
			return true
		}
	}
	return false
}

func (s sight) progress(interval time.Duration) bool {
	return s.any(func(p proto.Probed) bool { return p.Transfers || p.Suspended }) || slices.ContainsFunc(s.Ranks, func(r status.Rank) bool {
		alive := r.State == status.Running || r.State == status.Sleeping
		return r.State == status.Running && r.SpinningIn == "" || alive && r.Silent.Duration() < 2*interval
	})
}

func (l *Leader) hung(a *attempt, s sight) {
	if l.attempt != a || !l.machine.Running() {
		return
	}
	if a.watchdog.moved { // while the stacks were taken
		l.watchForHang(a)
		return
	}
	stacks := slices.DeleteFunc(s.Stacks(), func(line string) bool { return line == "" })
	l.notice(stacks[:min(len(stacks), mostStackLines)]...)
	what := "progress"
	if a.watchdog.beats {
		what = "heartbeat"
	}
	v := job.Failure(job.ExitTimeout, fmt.Errorf("no %s for %s: %s", what, l.Spec.HangTimeout, s.Diagnosis))
	if at := slices.IndexFunc(s.Ranks, func(r status.Rank) bool { return s.suspects.Has(r.Rank) }); at >= 0 {
		v.Culprit = &job.Exit{Rank: s.Ranks[at].Rank, Host: s.Ranks[at].Host, PID: s.Ranks[at].PID, Hung: true}
	}
	l.step(job.Hung{Verdict: v})
}
