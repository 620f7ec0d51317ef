package leader

import (
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	patrolInterval = time.Second
	// patience is how long a wait lasts before the user is told what it is for.
	patience = 5 * time.Second
)

// patrol looks, once a second, for waits that last.
type patrol struct {
	said     map[string]bool
	starting time.Time // since when the job has been waiting for agents or workers
	showing  bool
}

// once gives a notice, unless it has been given.
func (p *patrol) once(l *Leader, line string) {
	const most = 100
	if p.said == nil {
		p.said = map[string]bool{}
	}
	if !p.said[line] && len(p.said) < most {
		p.said[line] = true
		l.notice(line)
	}
}

func (l *Leader) goOnPatrol() {
	if l.verdict != nil {
		return
	}
	// In a job so large that looking takes long, it is done less often.
	began := time.Now()
	defer func() { l.loop.After(max(patrolInterval, 50*time.Since(began)), l.goOnPatrol) }()
	if what, lasted := l.longestWait(); lasted.Duration() >= patience {
		l.patrol.showing = true
		l.announce(proto.Progress{What: what, For: lasted})
	} else if l.patrol.showing {
		l.patrol.showing = false
		l.announce(proto.Progress{})
	}
	l.breakOrphanedWaits()
	l.breakPartialBarriers()
	l.hintAtTorchStore()
}

func (l *Leader) longestWait() (what string, lasted status.Seconds) {
	p := &l.patrol
	if awaited := l.machine.Awaited(); awaited != "" {
		if p.starting.IsZero() {
			p.starting = time.Now().Add(-patrolInterval)
		}
		return awaited, status.Since(p.starting)
	}
	if p.starting = (time.Time{}); !l.machine.Running() {
		return "", 0
	}
	if hold, found := l.longestHold(); found {
		return fmt.Sprintf("%s %s", hold.Ranks.Named(), hold), hold.Seconds
	}
	if waits := l.torchWaits(); len(waits) > 0 {
		return fmt.Sprintf("for %s of torch's store; `muster status` shows who", quoteKeys(waits[0].Keys)), status.Since(waits[0].Since)
	}
	return "", 0
}

// breakOrphanedWaits steps in when a rank has left and all the others have long been asleep waiting for keys, which
// then nobody is there to set. A store does not know whose key it is asked for, so it cannot tell sooner.
func (l *Leader) breakOrphanedWaits() {
	const certainty = patience - 2*patrolInterval
	a, live := l.attempt, l.plan.Size-len(l.attempt.gone)
	if len(a.gone) == 0 || !l.machine.Running() || len(l.keyWaits())+len(l.torchWaits()) < live {
		return
	}
	l.inspect(proto.Processes, nil, func(s sight) {
		if l.attempt != a || slices.ContainsFunc(s.Ranks, func(r status.Rank) bool {
			orphaned := r.State == status.Sleeping && r.Wait != nil && r.Wait.Kind == status.ForKey && r.Wait.Seconds.Duration() >= certainty
			return !orphaned && r.State != status.Exited
		}) {
			return
		}
		// One of ours gets an error, and may well have been a mere watcher. torch's protocol has no errors.
		if l.failKeyWaits(a.gone[0]); len(l.torchWaits()) > 0 {
			l.step(job.Needed{Rank: a.gone[0].Rank})
		}
	})
}

// breakPartialBarriers fails a barrier that a task for some ranks has long been in, while another rank has no task.
func (l *Leader) breakPartialBarriers() {
	b := l.attempt.spaces[proto.UserSpace].barrier
	for rank, lane := range l.pool.lanes {
		if len(b) > 0 && b[rank] == nil && len(lane.given) == 0 {
			why := proto.Refuse(fmt.Errorf("a barrier needs every rank, but the task does not run on rank %d", rank))
			b.release(why, func(w *wait) bool { return w.task != nil && time.Since(w.since) >= patience })
			return
		}
	}
}

// hintAtTorchStore looks, a few times, for the signs of a script that sets MASTER_PORT itself: its ranks have loaded
// torch, and sleep between attempts to reach a store that nobody hosts there.
func (l *Leader) hintAtTorchStore() {
	a := l.attempt
	if a.services == nil || a.services.Torch == nil || a.services.Torch.Requests() > 0 || l.Spec.Mode != job.Run {
		return
	}
	const first, last = 10 * time.Second, 3 * time.Minute
	if due := first << a.hintLooks; due > last || time.Since(a.began) < due {
		return
	}
	a.hintLooks++
	l.inspect(proto.Processes, l.seats[0], func(s sight) {
		asleep := !slices.ContainsFunc(s.Ranks, func(r status.Rank) bool { return r.State != status.Sleeping || r.Wait != nil })
		if asleep && s.any(func(p proto.Probed) bool { return p.UsesTorch }) && a.services.Torch.Requests() == 0 {
			l.patrol.once(l, "waiting: the ranks have loaded torch and are asleep, but none has called its store; "+
				"a script that sets MASTER_PORT or a tcp:// address itself needs --torch-store rank0")
		}
	})
}
