package pool

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	// maxTasks of the pool may be unfinished, with those of drivers that have left.
	maxTasks = 16 * proto.MaxTasks
	// victimTime holds back an error that only tells of another rank's trouble, so that the cause can overtake it.
	victimTime = 500 * time.Millisecond
)

// A task is numbered when it is submitted, and every rank runs its tasks in that order. It stays here, where it can
// be withdrawn, until one of its ranks has nothing else to do; it is then assigned to all of them. One for
// any rank waits in the queues of all, and goes to the first that comes to it.
type task struct {
	proto.Submit
	number  uint64
	driver  *driver
	call    uint64
	bodies  []Body // one for all its ranks, or one for each
	timeout *timer

	assigned   bool
	streams    bool         // it has sent an item
	overlaps   map[int]bool // the ranks on which it goes on beside later tasks
	began      time.Time    // on the rank where it last came to overlap
	unfinished int
	unreported int
	results    []Send // that the driver has yet to get
	heldBack   []Send // for victimTime
	answered   bool   // its call is over, though ranks may still be in it

	barrierError *proto.Error // for a rank that enters a barrier after another has left the task
	abandonedAt  time.Time    // when it failed on some rank, or was interrupted
	fate         string       // which of those
	interrupted  bool
}

// worker is one rank's share of the tasks.
type worker struct {
	queued   []*task
	assigned []*task   // the rank is in the first
	since    time.Time // when it came to that one
	death    *proto.Error
	evicted  bool // it is stuck, and about to be killed
}

// current is the task that a rank is in, or nil.
func (m *Machine) current(rank int) *task {
	if rank < 0 || rank >= len(m.workers) || len(m.workers[rank].assigned) == 0 {
		return nil
	}
	return m.workers[rank].assigned[0]
}

func (m *Machine) stage(r Request) {
	d := m.driver(r.From)
	if len(d.staged) > 0 && (d.staged[0].Call != r.Call || len(d.staged) >= len(m.workers)) {
		m.takeStaged(d, 0) // the driver was interrupted before its Submit
	}
	d.staged = append(d.staged, r)
}

// takeStaged returns the bodies that were staged for a call, and frees any others.
func (m *Machine) takeStaged(d *driver, call uint64) (bodies []Body) {
	for _, r := range d.staged {
		if r.Call == call && call != 0 {
			bodies = append(bodies, r.Body)
		} else {
			m.free(r.Body)
		}
	}
	d.staged = nil
	return bodies
}

func (m *Machine) freeBodies(t *task) {
	for _, body := range t.bodies {
		m.free(body)
	}
	t.bodies = nil
}

func (m *Machine) submit(r Request, submit proto.Submit) error {
	d := m.driver(r.From)
	t := &task{Submit: submit, driver: d, call: r.Call, bodies: m.takeStaged(d, r.Call)}
	if t.bodies == nil {
		t.bodies = []Body{r.Body}
	} else {
		m.free(r.Body)
	}
	if t.Ranks == nil {
		t.Ranks = job.Share{Count: len(m.workers)}.Ranks()
	}
	if err := m.check(t); err != nil {
		m.freeBodies(t)
		return err
	}
	m.submitted++
	t.number, t.unfinished, t.unreported = m.submitted, len(t.Ranks), len(t.Ranks)
	m.tasks[t.number], d.tasks[t.call] = t, t
	m.trace(t, "submitted")
	if t.Timeout > 0 {
		t.timeout = m.after(t.Timeout, func() { m.timeOut(t, "timed out after "+job.Span(t.Timeout)) })
	}
	for _, rank := range t.Ranks {
		m.workers[rank].queued = append(m.workers[rank].queued, t)
	}
	for _, rank := range t.Ranks {
		m.dispatch(rank)
	}
	for _, stream := range m.streamsAhead(t) {
		m.tellBlocking(stream)
	}
	return nil
}

// trace logs nothing that the driver or the workers wrote but the task's name.
func (m *Machine) trace(t *task, what string) {
	if m.Log.Enabled(context.Background(), slog.LevelDebug) { // the arguments would be allocated for every task
		m.Log.Debug("task", "number", t.number, "name", t.Name, "driver", uint64(t.driver.id), "state", what)
	}
}

func (m *Machine) check(t *task) error {
	if m.draining {
		return errStopping
	}
	switch {
	case m.state == broken:
		t.driver.attempt = noAttempt
		return m.failure
	case m.state == starting || m.state == unopened:
		t.driver.attempt = noAttempt
		return errors.New("the pool has no workers now: it is being restarted, or that has failed")
	case len(t.driver.tasks) >= proto.MaxTasks:
		return fmt.Errorf("%d tasks of this driver are unfinished already", proto.MaxTasks)
	case len(m.tasks) >= maxTasks:
		return fmt.Errorf("%d tasks of the pool are unfinished already", maxTasks)
	case t.driver.tasks[t.call] != nil:
		return proto.ErrCallInUse
	case len(t.Ranks) == 0 || len(t.bodies) != 1 && (t.Any || len(t.bodies) != len(t.Ranks)):
		return fmt.Errorf("%d arguments for %d ranks", len(t.bodies), len(t.Ranks))
	}
	for i, rank := range t.Ranks {
		if rank < 0 || rank >= len(m.workers) || i > 0 && rank <= t.Ranks[i-1] {
			return fmt.Errorf("ranks %v: they must rise, from 0 to at most %d", []int(t.Ranks), len(m.workers)-1)
		}
		if m.stuck(rank) {
			return m.stuckError(m.current(rank))
		}
	}
	if err := m.lostState(t); err != nil {
		t.driver.attempt = noAttempt
		return err
	}
	if t.driver.attempt == noAttempt {
		t.driver.attempt = m.repaired
	}
	return nil
}

// lostState is the error for a task whose workers are dead, or are not those that its driver takes them for.
func (m *Machine) lostState(t *task) error {
	for _, rank := range t.Ranks {
		if death := m.workers[rank].death; death != nil {
			return *death
		}
	}
	if fresh := m.replacedSince(m.repaired, t.Ranks); m.state == repairing && len(fresh) > 0 {
		return fmt.Errorf("the pool is being repaired, and %s %s not ready", fresh.Named(), fresh.Agree("is", "are"))
	}
	if t.driver.attempt == noAttempt || len(m.replacedSince(t.driver.attempt, t.Ranks)) == 0 {
		return nil
	}
	what := "restarted the pool, so its state is lost"
	if lost := m.replacedSince(t.driver.attempt, job.Share{Count: len(m.workers)}.Ranks()); len(lost) < len(m.workers) {
		what = "repaired the pool, so the state of " + lost.Named() + " is lost"
	}
	return fmt.Errorf("another client has %s; this task has not run, but later ones will", what)
}

func (m *Machine) dispatch(rank int) {
	w := &m.workers[rank]
	if m.state != serving || len(w.assigned) > 0 || len(w.queued) == 0 {
		return
	}
	t := w.queued[0]
	if !t.Any {
		m.assign(t)
		return
	}
	m.leaveQueues(t)
	t.Any, t.Ranks, t.unfinished, t.unreported = false, job.RankSet{rank}, 1, 1
	w.queued = slices.Insert(w.queued, 0, t)
	m.assign(t)
	m.dispatchAll() // it may have held back the tasks behind it
}

// dispatchAfter finds work for a rank whose turn in t is over, and for those that t has held back.
func (m *Machine) dispatchAfter(t *task, rank int) {
	if t.abandonedAt.IsZero() {
		m.dispatch(rank)
	} else {
		m.dispatchAll()
	}
}

func (m *Machine) dispatchAll() {
	for rank := range m.workers {
		m.dispatch(rank)
	}
}

// assign gives a task to its ranks, after their earlier tasks. It holds the task back while one of them may be
// stuck, so that the task does not run on the others alone, and behind a task that waits for any rank to be free.
func (m *Machine) assign(t *task) bool {
	if t.Any {
		return false
	}
	for _, rank := range t.Ranks {
		if current := m.current(rank); current != nil && !current.abandonedAt.IsZero() {
			return false
		}
		for m.workers[rank].queued[0] != t {
			if !m.assign(m.workers[rank].queued[0]) {
				return false
			}
		}
	}
	t.assigned = true
	m.trace(t, "assigned")
	for _, rank := range t.Ranks {
		w := &m.workers[rank]
		if len(w.assigned) == 0 {
			w.since = m.now
		}
		w.queued, w.assigned = slices.Delete(w.queued, 0, 1), append(w.assigned, t)
	}
	ranksPerBody := len(t.Ranks) / len(t.bodies)
	for i, body := range t.bodies {
		m.do(Assign{t.number, t.driver.id, t.Ranks[i*ranksPerBody:][:ranksPerBody], body})
	}
	m.freeBodies(t)
	return true
}

func (m *Machine) withdraw(r Request, call uint64) error {
	t := m.driver(r.From).tasks[call]
	if t == nil || t.assigned {
		return errors.New("the task has begun")
	}
	m.unqueue(t)
	m.closeCall(t, nil)
	m.dispatchAll()
	m.reply(r, proto.OK{})
	return nil
}

func (m *Machine) leaveQueues(t *task) {
	for _, rank := range t.Ranks {
		m.workers[rank].queued = slices.DeleteFunc(m.workers[rank].queued, func(other *task) bool { return other == t })
	}
}

func (m *Machine) unqueue(t *task) {
	m.leaveQueues(t)
	m.freeBodies(t)
	t.unfinished = 0
}

// endTurn takes a rank out of the task that it is in.
func (m *Machine) endTurn(rank int) {
	w := &m.workers[rank]
	w.assigned, w.since = slices.Delete(w.assigned, 0, 1), m.now
	if next := m.current(rank); next != nil && !next.abandonedAt.IsZero() {
		m.after(m.FailGrace, m.failStuck)
	}
}

func (m *Machine) finished(r Request, result proto.Result) {
	rank := r.Process.Rank
	t := m.running(rank, r.Call)
	if t == nil {
		m.free(r.Body)
		return
	}
	finished := Finished{Rank: rank, Name: t.Name, Began: m.workers[rank].since}
	if t.overlaps[rank] {
		delete(t.overlaps, rank)
		finished.Began = t.began
	} else {
		m.endTurn(rank)
	}
	t.unfinished--
	m.failBarrierOnce(t, rank)

	result.Rank = rank
	send := Send{t.driver.id, t.call, result, r.Body}
	firstFailure := result.Error != "" && t.abandonedAt.IsZero()
	switch {
	case firstFailure && diagnose.Secondary(result.Kind != "", result.Error):
		t.heldBack = append(t.heldBack, send)
		m.after(victimTime, func() { m.reportHeldBack(t) })
	case firstFailure:
		finished.Error = result.Error
		fallthrough
	default:
		m.report(t, send)
	}
	m.do(finished)
	m.dispatchAfter(t, rank)
}

func (m *Machine) reportHeldBack(t *task) {
	held := t.heldBack
	t.heldBack = nil
	for _, send := range held {
		m.report(t, send)
	}
	m.dispatchAll()
}

// report passes a rank's result on to the driver.
func (m *Machine) report(t *task, send Send) {
	result := send.Message.(proto.Result)
	failed := result.Error != ""
	t.results, t.unreported = append(t.results, send), t.unreported-1
	if failed && t.abandonedAt.IsZero() {
		m.abandon(t, proto.TaskOver{Rank: result.Rank}, fmt.Sprintf("failed on rank %d (%s)", result.Rank, lastwords.Gist(result.Error)))
	}
	if t.answered || t.unreported == 0 || t.Gather && failed {
		m.closeCall(t, nil)
	} else if !t.Gather {
		m.sendResults(t)
	}
}

func (m *Machine) sendResults(t *task) {
	for _, send := range t.results {
		if !t.answered {
			m.do(send)
		}
		m.free(send.Body)
	}
	t.results = nil
}

// closeCall sends the driver what it has yet to get, then the error if there is one, and nothing after that.
func (m *Machine) closeCall(t *task, why *proto.Error) {
	m.sendResults(t)
	if !t.answered {
		t.answered = true
		m.trace(t, "answered")
		delete(t.driver.tasks, t.call)
		m.refuseUnacked(t.driver, func(u unacked) bool { return u.task == t })
		m.timers.stop(t.timeout)
		if why != nil {
			m.do(Send{To: t.driver.id, Call: t.call, Message: *why})
		}
	}
	if t.unfinished == 0 && t.heldBack == nil {
		delete(m.tasks, t.number)
	}
}

// failTasks ends every call that is under way.
func (m *Machine) failTasks(why proto.Error) {
	for _, number := range slices.Sorted(maps.Keys(m.tasks)) {
		t := m.tasks[number]
		if !t.answered {
			t.driver.attempt = noAttempt
		}
		m.closeCall(t, &why)
		m.drop(t)
	}
	m.dropTasks()
}

func (m *Machine) dropTasks() {
	for _, t := range m.tasks {
		m.drop(t)
	}
	clear(m.tasks)
	clear(m.workers)
	m.timers = nil
}

func (m *Machine) drop(t *task) {
	m.freeBodies(t)
	for _, send := range slices.Concat(t.results, t.heldBack) {
		m.free(send.Body)
	}
	t.results, t.heldBack = nil, nil
}
