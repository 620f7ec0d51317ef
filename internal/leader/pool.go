package leader

import (
	"fmt"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// This file drives the pool's state machine.

func (l *Leader) servePool(c *client, f wire.Frame) error {
	if l.pool == nil {
		return fmt.Errorf("job %s has no pool: `muster drive` and `muster serve` make one, `muster run` does not", l.Job)
	}
	switch m := f.Message.(type) {
	case proto.Output:
		return l.mergeOutput(c, f, m)
	case proto.Item:
		l.attempt.watchdog.moved = true
	}
	request := pool.Request{From: c.id, Process: c.Process, Call: f.Call, Message: f.Message}
	if f.Body != nil {
		request.Body = f.Body.Retain()
	}
	l.stepPool(request)
	return nil
}

func (l *Leader) stepPool(event any) {
	if l.pool == nil {
		return
	}
	var events []job.Event // they may bring the pool's next step, so they come last
	for _, action := range l.pool.Step(time.Now(), event) {
		switch a := action.(type) {
		case pool.Send:
			if c := l.clients[a.To]; c != nil {
				c.send(wire.Frame{Message: a.Message, Call: a.Call, Body: blob(a.Body)})
			}
		case pool.Assign:
			l.sendToRanks(a.Ranks, func(ranks job.RankSet) wire.Frame {
				return wire.Frame{Message: proto.Queue{Ranks: ranks, Driver: uint64(a.Driver)}, Call: a.Task, Body: blob(a.Body)}
			})
		case pool.Free:
			blob(a.Body).Release()
		case pool.Abort:
			l.sendToRanks(a.Ranks, func(ranks job.RankSet) wire.Frame {
				return wire.Frame{Message: proto.AbortTask{Ranks: ranks, Over: a.Over}}
			})
		case pool.FailBarrier:
			l.attempt.failBarriers(a.Why, func(w *wait) bool { return w.task == a.Task })
		case pool.Finished:
			l.timeline.finished(a)
			l.attempt.watchdog.moved = true
			l.abortOrphanedWaits()
		case pool.Overlapped:
			l.abortOrphanedWaits()
		case pool.Tell:
			events = append(events, a.Event)
		}
	}
	l.wakeBy(l.pool.Deadline())
	for _, event := range events {
		l.step(event)
	}
}

func blob(body pool.Body) *wire.Blob {
	b, _ := body.(*wire.Blob)
	return b
}

// sendToRanks sends one frame to each agent that has some of the ranks.
func (l *Leader) sendToRanks(ranks job.RankSet, frame func(job.RankSet) wire.Frame) {
	for len(ranks) > 0 {
		share, count := l.plan.ShareOf(ranks[0]), 1
		for count < len(ranks) && share.Holds(ranks[count]) {
			count++
		}
		if agent := l.agents[share.Node.Index]; agent != nil {
			agent.send(frame(ranks[:count]))
		}
		ranks = ranks[count:]
	}
}

func (l *Leader) taskOf(rank int) pool.Task {
	if l.pool == nil {
		return pool.Task{}
	}
	return l.pool.TaskOf(rank)
}

func (l *Leader) abortOrphanedWaits() {
	for c := range l.attempt.collectives {
		l.abortOrphanedWait(c)
	}
}

// abortOrphanedWait ends a client's wait in a collective for a rank that is not in its task.
func (l *Leader) abortOrphanedWait(c *client) {
	if l.pool == nil {
		return
	}
	linked := func(rank int) bool {
		_, opened := l.attempt.spaces[proto.LinksSpace].Get(proto.OpenedKey(rank))
		return opened
	}
	if over, found := l.pool.AbsentPeer(c.Rank, l.attempt.collectives[c].Ranks, linked); found {
		c.reply(0, over)
	}
}
