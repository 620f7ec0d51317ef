package leader

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// victimTime holds back a task's error that only tells of a lost peer, so that the real cause can overtake it.
const victimTime = 500 * time.Millisecond

// A task is numbered when it is submitted, and every rank runs its tasks in that order. It stays with the leader,
// where it can be withdrawn, until one of its ranks has nothing else to do; it is then released to all of them.
type task struct {
	proto.Submit
	number uint64
	driver *client
	call   uint64
	bodies []*wire.Blob // one for all its ranks, or one for each
	timer  *time.Timer

	released   bool
	unfinished int
	unreported int
	gathered   []wire.Frame
	answered   bool // its call is over, though ranks may still be in it

	deserted  *proto.Error // for a rank that enters a barrier after another has left the task
	abandoned time.Time    // when it failed on some rank, or was interrupted
	fate      string       // which of those
}

// lane is one rank's share of the tasks.
type lane struct {
	queued []*task   // not released
	given  []*task   // released; the rank is in the first
	since  time.Time // when it came to that one
}

// current is the task that a rank is in, or nil.
func (p *pool) current(rank int) *task {
	if rank < 0 || rank >= len(p.lanes) || len(p.lanes[rank].given) == 0 {
		return nil
	}
	return p.lanes[rank].given[0]
}

func (t *task) dropBodies() {
	for _, body := range t.bodies {
		body.Release()
	}
	t.bodies = nil
}

// takeStaged returns the bodies that were staged for a call, and drops any others.
func (c *client) takeStaged(call uint64) (bodies []*wire.Blob) {
	for _, f := range c.staged {
		if f.Call == call {
			bodies = append(bodies, f.Body)
		} else {
			f.Body.Release()
		}
	}
	c.staged = nil
	return bodies
}

func (p *pool) submit(c *client, f wire.Frame, m proto.Submit) error {
	t := &task{Submit: m, driver: c, call: f.Call, bodies: c.takeStaged(f.Call)}
	if t.bodies == nil {
		t.bodies = []*wire.Blob{f.Body.Retain()}
	}
	if t.Ranks == nil {
		t.Ranks = job.RanksWhere(len(p.lanes), func(int) bool { return true })
	}
	if err := p.check(t); err != nil {
		t.dropBodies()
		return err
	}
	p.lastTask++
	t.number, t.unfinished, t.unreported = p.lastTask, len(t.Ranks), len(t.Ranks)
	if c.tasks == nil {
		c.tasks = map[uint64]*task{}
	}
	p.tasks[t.number], c.tasks[t.call] = t, t
	if t.Timeout > 0 {
		t.timer = p.l.loop.After(t.Timeout, func() { p.timeOut(t, "timed out after "+job.Span(t.Timeout)) })
	}
	for _, rank := range t.Ranks {
		p.lanes[rank].queued = append(p.lanes[rank].queued, t)
	}
	for _, rank := range t.Ranks {
		p.dispatch(rank)
	}
	return nil
}

func (p *pool) check(t *task) error {
	if p.draining {
		return errStopping
	}
	if err := p.lostWorkers(t.driver); err != nil {
		t.driver.trusts = noAttempt
		return err
	}
	switch t.driver.trusts = p.l.attempt.number; {
	case len(t.driver.tasks) >= proto.MaxTasks:
		return fmt.Errorf("%d tasks of this driver are unfinished already", proto.MaxTasks)
	case len(p.tasks) >= maxPoolTasks:
		return fmt.Errorf("%d tasks of the pool are unfinished already", maxPoolTasks)
	case t.driver.tasks[t.call] != nil:
		return errCallInUse
	case len(t.Ranks) == 0 || len(t.bodies) != 1 && len(t.bodies) != len(t.Ranks):
		return fmt.Errorf("%d arguments for %d ranks", len(t.bodies), len(t.Ranks))
	}
	for i, rank := range t.Ranks {
		if rank < 0 || rank >= len(p.lanes) || i > 0 && rank <= t.Ranks[i-1] {
			return fmt.Errorf("ranks %v: they must rise, from 0 to at most %d", []int(t.Ranks), len(p.lanes)-1)
		}
		if p.stuck(rank) {
			return p.stuckError(p.current(rank))
		}
	}
	return nil
}

// lostWorkers is the error for a driver whose workers, and their state, are gone.
func (p *pool) lostWorkers(c *client) error {
	switch {
	case p.state == broken:
		return p.failure
	case p.state != serving:
		return errors.New("the pool has no workers now: it is being restarted, or that has failed")
	case c.trusts != noAttempt && c.trusts != p.l.attempt.number:
		return errors.New("another client has restarted the pool, so its state is lost; this task has not run, but later ones will")
	}
	return nil
}

func (p *pool) dispatch(rank int) {
	if lane := &p.lanes[rank]; len(lane.given) == 0 && len(lane.queued) > 0 {
		p.release(lane.queued[0])
	}
}

func (p *pool) dispatchAll() {
	for rank := range p.lanes {
		p.dispatch(rank)
	}
	p.checkDrained()
}

// release sends a task to its ranks' agents, after the earlier tasks of those ranks. It holds the task back while
// one of them may be stuck, so that the task does not run on the others alone.
func (p *pool) release(t *task) bool {
	for _, rank := range t.Ranks {
		if current := p.current(rank); current != nil && !current.abandoned.IsZero() {
			return false
		}
		for p.lanes[rank].queued[0] != t {
			if !p.release(p.lanes[rank].queued[0]) {
				return false
			}
		}
	}
	t.released = true
	now := time.Now()
	for _, rank := range t.Ranks {
		lane := &p.lanes[rank]
		if len(lane.given) == 0 {
			lane.since = now
		}
		lane.queued, lane.given = slices.Delete(lane.queued, 0, 1), append(lane.given, t)
	}
	for i := 0; i < len(t.Ranks); {
		share, body, end := p.l.plan.ShareOf(t.Ranks[i]), t.bodies[min(i, len(t.bodies)-1)], i+1
		for len(t.bodies) == 1 && end < len(t.Ranks) && share.Holds(t.Ranks[end]) {
			end++ // a body that is for all crosses once to each agent
		}
		queue := proto.Queue{Ranks: t.Ranks[i:end], Driver: t.driver.id}
		p.l.seats[share.Node.Index].link.Send(wire.Frame{Message: queue, Call: t.number, Body: body})
		i = end
	}
	t.dropBodies()
	return true
}

func (p *pool) unqueue(t *task) {
	for _, rank := range t.Ranks {
		p.lanes[rank].queued = slices.DeleteFunc(p.lanes[rank].queued, func(other *task) bool { return other == t })
	}
	t.dropBodies()
	t.unfinished = 0
}

func (p *pool) finished(rank int, f wire.Frame, result proto.Result) {
	t := p.current(rank)
	if t == nil || t.number != f.Call {
		return
	}
	lane := &p.lanes[rank]
	p.l.timeline.Span(rank, "task", t.Name, lane.since)
	p.l.attempt.watchdog.moved = true
	lane.given, lane.since = slices.Delete(lane.given, 0, 1), time.Now()
	t.unfinished--
	if t.unfinished > 0 && t.deserted == nil {
		p.desert(t, rank, leftTask(rank, t))
	}
	for c := range p.l.attempt.collectives {
		p.releaseDeserted(c)
	}

	result.Rank = rank
	f = wire.Frame{Message: result, Call: t.call, Body: f.Body.Retain()}
	if result.Error != "" && t.abandoned.IsZero() && lastwords.Classify(result.Error) != lastwords.Own {
		p.l.loop.After(victimTime, func() { p.report(t, f); p.dispatchAll() })
	} else {
		p.report(t, f)
	}
	if next := p.current(rank); next != nil && !next.abandoned.IsZero() {
		p.l.loop.After(p.l.Spec.FailGrace, p.failStuck)
	}
	if t.abandoned.IsZero() {
		p.dispatch(rank)
		p.checkDrained()
	} else {
		p.dispatchAll()
	}
}

// report passes a rank's result on to the driver. It takes over the frame's body.
func (p *pool) report(t *task, f wire.Frame) {
	result := f.Message.(proto.Result)
	failed := result.Error != ""
	t.gathered, t.unreported = append(t.gathered, f), t.unreported-1
	if failed && t.abandoned.IsZero() {
		p.l.timeline.Mark(result.Rank, "task failed", lastwords.Of(result.Error))
		p.abandon(t, proto.TaskOver{Rank: result.Rank}, fmt.Sprintf("failed on rank %d (%s)", result.Rank, lastwords.Gist(result.Error)))
	}
	if t.answered || t.unreported == 0 || t.Gather && failed {
		p.closeCall(t, nil)
	} else if !t.Gather {
		t.flush()
	}
}

func (t *task) flush() {
	for _, f := range t.gathered {
		if !t.answered {
			t.driver.send(f)
		}
		f.Body.Release()
	}
	t.gathered = nil
}

// closeCall sends the driver what it has yet to get, then the error if there is one, and nothing after that.
func (p *pool) closeCall(t *task, why *proto.Error) {
	t.flush()
	if !t.answered {
		t.answered = true
		delete(t.driver.tasks, t.call)
		t.driver.forgive(func(d debt) bool { return d.task == t })
		if t.timer != nil {
			t.timer.Stop()
		}
		if why != nil {
			t.driver.reply(t.call, *why)
		}
	}
	if t.unfinished == 0 {
		delete(p.tasks, t.number)
	}
}

// desert releases the ranks that wait in a barrier of a task which can no longer be complete.
func (p *pool) desert(t *task, rank int, why string) {
	t.deserted = &proto.Error{Kind: proto.KindRefused, Rank: rank, Message: why}
	for _, s := range p.l.attempt.spaces {
		s.barrier.release(*t.deserted, func(w *wait) bool { return w.task == t })
	}
}

// releaseDeserted ends a client's wait in a collective for a rank that is not in the task. One that has opened its
// links says so itself, after what it has sent; the leader's word could overtake that.
func (p *pool) releaseDeserted(c *client) {
	t := p.current(c.rank)
	if t == nil {
		return
	}
	links := p.l.attempt.spaces[proto.LinksSpace]
	for _, rank := range p.l.attempt.collectives[c].Ranks {
		over := proto.TaskOver{Task: t.number, Rank: rank, Why: leftTask(rank, t)}
		if !t.Ranks.Has(rank) {
			over.Why = fmt.Sprintf("task %s does not run on rank %d", t.Name, rank)
		} else if _, linked := links.Get(proto.OpenedKey(rank)); linked || slices.Contains(p.lanes[rank].given, t) {
			continue
		}
		c.reply(0, over)
		return
	}
}

func leftTask(rank int, t *task) string {
	return fmt.Sprintf("lost rank %d, which has left task %s", rank, t.Name)
}
