package leader

import (
	"fmt"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// This file drives each pool's state machine.

func (g *gang) servePool(c *client, f wire.Frame) error {
	if g.pool == nil {
		if len(g.pools()) > 0 {
			return fmt.Errorf("role %s is no pool, as it has a command of its own", g.role.Name)
		}
		return g.errNoPool()
	}
	if _, is := f.Message.(proto.Item); is {
		g.attempt.watchdog.moved = true
	}
	request := pool.Request{From: c.id, Process: c.Process, Call: f.Call, Message: f.Message}
	if f.Body != nil {
		request.Body = f.Body.Retain()
	}
	g.stepPool(request)
	return nil
}

func (l *Leader) errNoPool() error {
	return fmt.Errorf("job %s has no pool: `muster drive` and `muster serve` make one, `muster run` does not", l.Job)
}

func (l *Leader) stepPools(event any) {
	for _, g := range l.gangs {
		g.stepPool(event)
	}
}

func (g *gang) stepPool(event any) {
	if g.pool == nil {
		return
	}
	var events []job.Event // they may bring the pool's next step, so they come last
	for _, action := range g.pool.Step(time.Now(), event) {
		switch a := action.(type) {
		case pool.Send:
			if c := g.clients[a.To]; c != nil {
				c.send(wire.Frame{Message: a.Message, Call: a.Call, Body: blob(a.Body)})
			}
		case pool.Assign:
			g.sendToRanks(a.Ranks, func(ranks job.RankSet) wire.Frame {
				return wire.Frame{Message: proto.Queue{Role: g.role.Name, Ranks: ranks, Driver: uint64(a.Driver)}, Call: a.Task, Body: blob(a.Body)}
			})
		case pool.Free:
			blob(a.Body).Release()
		case pool.Abort:
			g.sendToRanks(a.Ranks, func(ranks job.RankSet) wire.Frame {
				return wire.Frame{Message: proto.AbortTask{Role: g.role.Name, Ranks: ranks, Over: a.Over}}
			})
		case pool.FailBarrier:
			g.attempt.failBarriers(a.Why, func(w *wait) bool { return w.task == a.Task })
		case pool.Finished:
			g.timeline.finished(a)
			g.attempt.failedLast[a.Rank] = a.Error != ""
			g.attempt.watchdog.moved = true
			g.abortOrphanedWaits()
		case pool.Overlapped:
			g.abortOrphanedWaits()
		case pool.Tell:
			events = append(events, a.Event)
		}
	}
	g.wakeBy(g.pool.Deadline())
	for _, event := range events {
		g.step(event)
	}
}

func blob(body pool.Body) *wire.Blob {
	b, _ := body.(*wire.Blob)
	return b
}

// sendToRanks sends one frame to each agent that has some of the ranks.
func (g *gang) sendToRanks(ranks job.RankSet, frame func(job.RankSet) wire.Frame) {
	for len(ranks) > 0 {
		share, count := g.plan.ShareOf(ranks[0]), 1
		for count < len(ranks) && share.Holds(ranks[count]) {
			count++
		}
		if agent := g.agents[share.Node.Index]; agent != nil {
			agent.send(frame(ranks[:count]))
		}
		ranks = ranks[count:]
	}
}

func (g *gang) taskOf(rank int) pool.Task {
	if g.pool == nil {
		return pool.Task{}
	}
	return g.pool.TaskOf(rank)
}

func (g *gang) abortOrphanedWaits() {
	for c := range g.attempt.collectives {
		g.abortOrphanedWait(c)
	}
}

// abortOrphanedWait ends a client's wait in a collective for a rank that is not in its task.
func (g *gang) abortOrphanedWait(c *client) {
	if g.pool == nil || c.bridge != nil {
		return
	}
	linked := func(rank int) bool {
		_, opened := g.attempt.spaces[proto.LinksSpace].Get(proto.OpenedKey(rank))
		return opened
	}
	if over, found := g.pool.AbsentPeer(c.Rank, g.attempt.collectives[c].Ranks, linked); found {
		c.reply(0, over)
	}
}
