package pool

import (
	"maps"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/testkit"
	"github.com/muster/muster/internal/wire/proto"
)

const size = 3

// TestEveryPoolKeepsItsPromises plays random drivers against workers that finish, fail and die at random. All ranks
// must get their tasks in one order, and none twice. Once the workers have finished, every call must be over and every
// item answered. Every body must be freed once, and not be used after that.
func TestEveryPoolKeepsItsPromises(t *testing.T) {
	testkit.Check(t, 3000, func(t *rapid.T) {
		w := &world{t: t, machine: newMachine(), firstDriver: 'a', now: time.Unix(0, 0), bodies: map[Body]bool{}, calls: map[call]int{}}
		w.view = job.NewView("", -1, job.Plan{Size: size})
		w.step(job.Planned{Plan: w.view.Plan})
		w.step(fromDriver('a', 0, open, nil))
		for range rapid.IntRange(0, 60).Draw(t, "events") {
			w.disturb()
		}
		for rounds := 0; w.finishOne() || w.wait(); rounds++ {
			if rounds > 1000 {
				t.Fatal("it never comes to rest")
			}
		}
		if len(w.calls) > 0 || len(w.bodies) > 0 || len(w.machine.tasks) > 0 {
			t.Fatalf("at rest with the calls %v, the bodies %v and %d tasks", w.calls, w.bodies, len(w.machine.tasks))
		}
	})
}

type call struct {
	client Client
	number uint64
}

type world struct {
	t           *rapid.T
	machine     *Machine
	now         time.Time
	count       int
	view        job.View
	dead        job.RankSet
	firstDriver Client // of the two that are there

	queues      [size][]uint64 // what each worker has yet to finish
	overlapping [size][]uint64
	last        [size]uint64
	bodies      map[Body]bool
	calls       map[call]int // the results that each is still to get
}

func (w *world) body() Body {
	w.count++
	w.bodies[w.count] = true
	return w.count
}

func (w *world) use(body Body) {
	if body != nil && !w.bodies[body] {
		w.t.Fatalf("body %v is used after it was freed", body)
	}
}

func (w *world) step(event any) {
	var told []job.Event
	for _, action := range w.machine.Step(w.now, event) {
		switch a := action.(type) {
		case Assign:
			w.use(a.Body)
			for _, rank := range a.Ranks {
				if a.Task <= w.last[rank] || slices.Contains(w.dead, rank) {
					w.t.Fatalf("rank %d gets task %d after task %d, or dead", rank, a.Task, w.last[rank])
				}
				w.queues[rank], w.last[rank] = append(w.queues[rank], a.Task), a.Task
			}
		case Free:
			w.use(a.Body)
			delete(w.bodies, a.Body)
		case Send:
			w.use(a.Body)
			w.received(a)
		case Tell:
			told = append(told, a.Event)
		}
	}
	for _, event := range told {
		switch e := event.(type) {
		case job.Opened:
			w.queues = [size][]uint64{}
			w.start(nil)
		case job.Repair:
			if slices.ContainsFunc(w.queues[:], func(queue []uint64) bool { return len(queue) > 0 }) {
				w.t.Fatalf("a repair begins while the workers have %v", w.queues)
			}
			w.start(w.dead)
		case job.Evict:
			for _, rank := range e.Ranks {
				w.kill(rank)
			}
		}
	}
}

func (w *world) start(replaced job.RankSet) {
	start := next(w.view, replaced)
	w.view, w.dead = start.View, nil
	w.step(start)
	w.step(job.Serving{})
}

func (w *world) kill(rank int) {
	if !slices.Contains(w.dead, rank) && w.machine.state != broken {
		w.dead, w.queues[rank], w.overlapping[rank] = append(w.dead, rank), nil, nil
		w.step(job.Died{Cause: death(rank)})
	}
}

func (w *world) received(send Send) {
	c := call{send.To, send.Call}
	switch send.Message.(type) {
	case proto.Result:
		w.calls[c]--
		if w.calls[c] < 0 && send.To >= w.firstDriver {
			w.t.Fatalf("%+v gets a result after it was over", c)
		}
		if w.calls[c] <= 0 {
			delete(w.calls, c)
		}
	case proto.Error, proto.OK, proto.Pool:
		delete(w.calls, c)
	}
}

func (w *world) finish(rank int, result proto.Result) {
	task := w.queues[rank][0]
	w.queues[rank] = w.queues[rank][1:]
	w.step(fromWorker(rank, task, result, w.body()))
}

func (w *world) overlap(rank int) {
	task := w.queues[rank][0]
	w.queues[rank], w.overlapping[rank] = w.queues[rank][1:], append(w.overlapping[rank], task)
	w.step(fromWorker(rank, task, proto.Overlap{}, nil))
}

func (w *world) finishOverlapping(rank, i int, result proto.Result) {
	task := w.overlapping[rank][i]
	w.overlapping[rank] = slices.Delete(w.overlapping[rank], i, i+1)
	w.step(fromWorker(rank, task, result, w.body()))
}

// finishOne leaves the overlapping tasks for last, as no other may wait for them.
func (w *world) finishOne() bool {
	rank := slices.IndexFunc(w.queues[:], func(queue []uint64) bool { return len(queue) > 0 })
	if rank >= 0 {
		w.finish(rank, proto.Result{})
		return true
	}
	if w.machine.state == serving && slices.ContainsFunc(w.machine.workers, func(w worker) bool { return len(w.queued) > 0 }) {
		w.t.Fatal("a task is queued while every worker is free")
	}
	rank = slices.IndexFunc(w.overlapping[:], func(tasks []uint64) bool { return len(tasks) > 0 })
	if rank >= 0 {
		w.finishOverlapping(rank, 0, proto.Result{})
	}
	return rank >= 0
}

func (w *world) wait() bool {
	next := w.machine.Deadline()
	if !next.IsZero() {
		w.now = next
		w.step(job.Tick{})
	}
	return !next.IsZero()
}

func (w *world) disturb() {
	driver, rank := w.firstDriver+Client(rapid.IntRange(0, 1).Draw(w.t, "driver")), rapid.IntRange(0, size-1).Draw(w.t, "rank")
	earlier := w.count - rapid.IntRange(0, 4).Draw(w.t, "earlier")
	switch rapid.IntRange(0, 19).Draw(w.t, "kind") {
	case 0, 1, 2, 3:
		w.submit(driver)
	case 4, 5, 6:
		if len(w.queues[rank]) > 0 {
			w.finish(rank, proto.Result{Error: errorTexts[rapid.SampledFrom([]string{"", "", "raised", "victim"}).Draw(w.t, "error")]})
		}
	case 7:
		if len(w.queues[rank]) > 0 {
			body := w.body()
			w.calls[call{Client(rank), uint64(w.count)}] = 1
			w.step(fromWorker(rank, uint64(w.count), proto.Item{Task: w.queues[rank][0]}, body))
		}
	case 8:
		w.step(fromDriver(driver, earlier, proto.Cancel{}, nil))
	case 9:
		if d := w.machine.drivers[driver]; d != nil && d.tasks[uint64(earlier)] != nil && !d.tasks[uint64(earlier)].assigned {
			delete(w.calls, call{driver, uint64(earlier)})
		}
		w.step(fromDriver(driver, 0, proto.Withdraw{Task: uint64(earlier)}, nil))
	case 10:
		w.wait()
	case 11:
		w.step(Detached{w.firstDriver})
		maps.DeleteFunc(w.calls, func(c call, _ int) bool { return c.client == w.firstDriver })
		w.firstDriver++
	case 12:
		w.queues = [size][]uint64{}
		w.step(job.Broken{Cause: job.Verdict{Lines: []string{"a worker died"}}})
	case 16, 17:
		if len(w.queues[rank]) > 0 {
			w.overlap(rank)
		}
	case 18:
		if count := len(w.overlapping[rank]); count > 0 {
			failure := errorTexts[rapid.SampledFrom([]string{"", "raised", "victim"}).Draw(w.t, "error")]
			w.finishOverlapping(rank, rapid.IntRange(0, count-1).Draw(w.t, "which"), proto.Result{Error: failure})
		}
	case 19:
		for _, task := range w.overlapping[rank] {
			body := w.body()
			w.calls[call{Client(rank), uint64(w.count)}] = 1
			w.step(fromWorker(rank, uint64(w.count), proto.Item{Task: task}, body))
		}
	case 14:
		w.kill(rank)
	case 15:
		w.count++
		w.calls[call{driver, uint64(w.count)}] = 1
		w.step(fromDriver(driver, w.count, proto.Open{Worker: open.Worker, Repair: true}, nil))
	case 13:
		w.step(fromDriver(driver, 0, proto.Open{Worker: open.Worker, Restart: true}, nil))
	}
}

func (w *world) submit(driver Client) {
	mask := rapid.IntRange(1, 1<<size-1).Draw(w.t, "ranks")
	submit := proto.Submit{Ranks: job.RanksWhere(size, func(rank int) bool { return mask>>rank&1 == 1 })}
	submit.Timeout = time.Duration(rapid.IntRange(0, 1).Draw(w.t, "timeout")) * time.Second
	body, number := w.body(), w.count
	submit.Any = rapid.IntRange(0, 2).Draw(w.t, "any") == 0
	if !submit.Any && rapid.Bool().Draw(w.t, "scatter") {
		for range submit.Ranks {
			w.step(fromDriver(driver, number, proto.Stage{}, w.body()))
		}
	}
	w.calls[call{driver, uint64(number)}] = len(submit.Ranks)
	if submit.Any {
		w.calls[call{driver, uint64(number)}] = 1
	}
	w.step(fromDriver(driver, number, submit, body))
}
