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

func (g *gang) serveRecoverable(c *client, call uint64, message any) error {
	if err := c.checkWait(call); err != nil {
		return err
	}
	// The call of a process that this one has replaced waits until its connection closes, which may be heard of later.
	held, busy := g.heldCalls[c.Rank]
	if c.Rank == job.Nobody || busy && held.client.Process == c.Process && held.client.waits[held.call] == held.wait {
		return errors.New("only a rank can call a recoverable function, and only one at a time")
	}
	w := c.await(call, time.Now())
	w.withdraw = func() proto.Error {
		return proto.Error{Kind: proto.KindTimeout, Message: "the other ranks have not come to the recoverable function's start or end"}
	}
	leave, leaves := message.(proto.Leave)
	g.heldCalls[c.Rank] = heldCall{w, !leaves}
	if leaves {
		g.step(job.Leaving{Process: c.Process, Error: leave.Error, Secondary: leave.Secondary, Restart: leave.Restart})
	} else {
		g.step(job.Entering{Process: c.Process})
	}
	return nil
}

// answerHeld gives each of the ranks the reply that fits its call.
func (g *gang) answerHeld(ranks job.RankSet, toEnter, toLeave any) {
	for _, rank := range ranks {
		if held, waits := g.heldCalls[rank]; waits {
			delete(g.heldCalls, rank)
			held.answer(map[bool]any{true: toEnter, false: toLeave}[held.enters], nil)
		}
	}
}

var (
	errNoRecovery    = proto.Error{Kind: proto.KindAborted, Rank: job.Nobody, Message: "the recovery was given up, and this rank is being stopped"}
	errAttemptFailed = proto.Error{Kind: proto.KindAborted, Rank: job.Nobody, Message: "the attempt has failed, and this rank is being stopped"}
)

func (g *gang) release(a job.Release) {
	var outcome any = proto.Outcome{Again: a.Again}
	if a.Failed {
		outcome = errAttemptFailed
	}
	g.answerHeld(a.Ranks, errNoRecovery, outcome)
}

// interrupt ends every wait of the attempt. The stores refuse all requests from now until resume.
func (g *gang) interrupt(why proto.Error) {
	a := g.attempt
	a.interrupted = &why
	for agent := range a.watchers {
		agent.tell(proto.Interrupt{Role: g.role.Name, Cause: why})
	}
	g.endBridges()
	g.failKeyWaits(why)
	a.failBarriers(why, func(*wait) bool { return true })
	a.services.Interrupt()
}

func (g *gang) resume() {
	a := g.attempt
	a.interrupted = nil
	a.services.Resume()
	g.timeline.recovered()
	if g.Spec.HangTimeout > 0 {
		g.stalls.watchForHang(a)
	}
}
