package leader

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// flushTimeout is well within the time for which a client waits for the answer to its Cancel.
const flushTimeout = 500 * time.Millisecond

// barrier holds the ranks that have arrived. One that arrives again, from another thread, is early for the next.
type barrier map[int][]*wait

func (g *gang) arrive(c *client, call uint64, name proto.Space, since time.Time) error {
	a := g.attempt
	s, err := a.space(name)
	if err = errors.Join(err, c.checkWait(call)); err != nil {
		return err
	}
	if c.Rank == job.Nobody {
		return errors.New("only a rank can enter the job's barrier")
	}
	if name == proto.InitSpace && len(s.barrier) == 0 {
		g.step(job.Obstacle{Role: c.Role, Why: job.InMPIWorld})
	}
	if len(a.gone) > 0 {
		g.step(job.Needed{Process: a.view.Process(a.gone[0].Rank)})
		return a.gone[0]
	}
	task := g.taskOf(c.Rank)
	if task.BarrierError != nil {
		return *task.BarrierError
	}
	b, w := s.barrier, c.await(call, since)
	w.inBarrier, w.task = true, task.Number
	w.ended = func() {
		b.remove(w)
		a.timeline.waitedInStore(w, name, "a barrier")
	}
	w.withdraw = func() proto.Error {
		missing := b.missing(a.view.Size)
		return proto.Error{Kind: proto.KindTimeout, Ranks: missing, Message: fmt.Sprintf(
			"%s %s not reached the barrier", missing.Named(), missing.Agree("has", "have"))}
	}
	b[c.Rank] = append(b[c.Rank], w)
	if len(b) == a.view.Size {
		a.watchdog.advanced()
		for _, waits := range b {
			first := waits[0]
			first.end()
			g.ack(first.client, first.call)
		}
	}
	return nil
}

// cancelArrival answers with the ranks that are missing. Agents may be holding arrivals back, so they are asked first,
// once for all the cancellations that come meanwhile.
func (g *gang) cancelArrival(w *wait) {
	g.cancelled = append(g.cancelled, w)
	if len(g.cancelled) > 1 {
		return
	}
	g.probe(proto.Probe{Depth: proto.Leader}, g.plan.Shares, flushTimeout, func(map[*conn]proto.Probed) {
		reasons := make([]proto.Error, len(g.cancelled)) // all first, or each would count those before it as missing
		for i, w := range g.cancelled {
			reasons[i] = w.withdraw()
		}
		for i, w := range g.cancelled {
			w.answer(reasons[i], nil)
		}
		g.cancelled = nil
	})
}

func (b barrier) remove(w *wait) {
	rank := w.client.Rank
	b[rank] = slices.DeleteFunc(b[rank], func(other *wait) bool { return other == w })
	if len(b[rank]) == 0 {
		delete(b, rank)
	}
}

func (b barrier) missing(size int) job.RankSet {
	return job.RanksWhere(size, func(rank int) bool { return b[rank] == nil })
}

// fail answers the waits that choose accepts, and reports whether there were any.
func (b barrier) fail(why proto.Error, choose func(*wait) bool) (failed bool) {
	for _, waits := range b {
		for _, w := range slices.Clone(waits) {
			if choose(w) {
				w.answer(why, nil)
				failed = true
			}
		}
	}
	return failed
}

func (a *attempt) failBarriers(why proto.Error, choose func(*wait) bool) (failed bool) {
	for _, s := range a.spaces {
		failed = s.barrier.fail(why, choose) || failed
	}
	return failed
}
