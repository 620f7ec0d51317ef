package leader

import (
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// This file deals with tasks that are abandoned: they failed on one rank, or were interrupted. Their other ranks
// get the fail grace to come out. One that does not is stuck, and calls that need it fail until it does.

// inside lists the ranks that have yet to finish a task.
func (p *pool) inside(t *task) job.RankSet {
	return slices.DeleteFunc(slices.Clone(t.Ranks), func(rank int) bool {
		return t.released && !slices.Contains(p.lanes[rank].given, t)
	})
}

func (p *pool) abandon(t *task, over proto.TaskOver, fate string) {
	if t.abandoned.IsZero() {
		t.abandoned, t.fate = time.Now(), fate
		p.failed++
		p.l.loop.After(p.l.Spec.FailGrace, p.failStuck)
	}
	over.Task, over.Why = t.number, fmt.Sprintf("task %s %s", t.Name, fate)
	for _, rank := range p.inside(t) {
		for _, c := range p.l.attempt.watchers[rank] {
			c.reply(0, over)
		}
	}
}

// timeOut ends a task that its driver no longer waits for.
func (p *pool) timeOut(t *task, fate string) {
	if t.answered {
		return
	}
	busy := p.inside(t)
	why := proto.Error{Kind: proto.KindTimeout, Ranks: busy}
	if why.Message = fmt.Sprintf("task %s %s, before it began", t.Name, fate); t.released {
		why.Message = fmt.Sprintf("task %s %s; %s had not finished it", t.Name, fate, busy.Named())
	}
	p.interrupt(t, fate, why)
	p.dispatchAll()
}

func (p *pool) interrupt(t *task, fate string, why proto.Error) {
	if t.released {
		p.abandon(t, proto.TaskOver{Interrupt: true}, fate)
		p.desert(t, 0, fmt.Sprintf("task %s %s", t.Name, fate))
	} else {
		p.unqueue(t)
	}
	p.closeCall(t, &why)
}

func (p *pool) stuck(rank int) bool {
	t, grace := p.current(rank), p.l.Spec.FailGrace
	return t != nil && !t.abandoned.IsZero() && time.Since(t.abandoned) >= grace && time.Since(p.lanes[rank].since) >= grace
}

func (p *pool) stuckError(t *task) proto.Error {
	stuck := slices.DeleteFunc(p.inside(t), func(rank int) bool { return p.current(rank) != t })
	return proto.Error{Kind: proto.KindTimeout, Ranks: stuck, Message: fmt.Sprintf(
		"%s %s stuck in task %s, which %s %s ago; restarting the pool gives fresh workers",
		stuck.Named(), stuck.Agree("is", "are"), t.Name, t.fate, job.Span(time.Since(t.abandoned)))}
}

// failStuck ends the calls that wait for stuck ranks.
func (p *pool) failStuck() {
	reasons := map[*task]proto.Error{}
	for rank, lane := range p.lanes {
		if !p.stuck(rank) {
			continue
		}
		t := p.current(rank)
		why, known := reasons[t]
		if !known {
			why = p.stuckError(t)
			reasons[t] = why
		}
		p.closeCall(t, &why)
		for _, later := range slices.Concat(lane.given[1:], p.lanes[rank].queued) {
			if !later.answered {
				p.interrupt(later, "was dropped, as other ranks are stuck", why)
			}
		}
	}
	p.dispatchAll()
}
