package leader

import (
	"errors"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// This file connects the ranks' recoverable functions to the job's machine, which answers them in its own time.

// heldCall is a rank's Enter or Leave.
type heldCall struct {
	*wait
	enters bool
}

func (l *Leader) serveRecoverable(c *client, call uint64, message any) error {
	if err := c.checkWait(call); err != nil {
		return err
	}
	if held, busy := l.heldCalls[c.Rank]; c.Rank == job.Nobody || busy && held.client.waits[held.call] == held.wait {
		return errors.New("only a rank can call a recoverable function, and only one at a time")
	}
	w := c.await(call, time.Now())
	w.withdraw = func() proto.Error {
		return proto.Error{Kind: proto.KindTimeout, Message: "the other ranks have not come to the recoverable function's start or end"}
	}
	leave, leaves := message.(proto.Leave)
	l.heldCalls[c.Rank] = heldCall{w, !leaves}
	if leaves {
		l.step(job.Leaving{Process: c.Process, Error: leave.Error, Secondary: leave.Secondary, Restart: leave.Restart})
	} else {
		l.step(job.Entering{Process: c.Process})
	}
	return nil
}

// answerHeld gives each of the ranks the reply that fits its call.
func (l *Leader) answerHeld(ranks job.RankSet, toEnter, toLeave any) {
	for _, rank := range ranks {
		if held, waits := l.heldCalls[rank]; waits {
			delete(l.heldCalls, rank)
			held.answer(map[bool]any{true: toEnter, false: toLeave}[held.enters], nil)
		}
	}
}

var errNoRecovery = proto.Error{Kind: proto.KindAborted, Rank: job.Nobody, Message: "the recovery was given up, and this rank is being stopped"}

// interrupt ends every wait of the attempt. The stores refuse all requests from now until resume.
func (l *Leader) interrupt(why proto.Error) {
	a := l.attempt
	a.interrupted = &why
	for agent := range a.watchers {
		agent.tell(proto.Interrupt{Cause: why})
	}
	a.failKeyWaits(why)
	a.failBarriers(why, func(*wait) bool { return true })
	a.services.Interrupt()
}

func (l *Leader) resume() {
	a := l.attempt
	a.interrupted = nil
	a.services.Resume()
	l.timeline.recovered()
	if l.Spec.HangTimeout > 0 {
		l.stalls.watchForHang(a)
	}
}
