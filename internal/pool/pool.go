package leader

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

type poolState int

const (
	unopened poolState = iota
	starting
	serving
	broken
)

// pool is the life of a job's workers; tasks.go has the order of their tasks.
type pool struct {
	l        *Leader
	state    poolState
	worker   job.Command // as a client named it; zero for the job's own program
	runtimes []string    // of each worker that has enlisted
	openers  []opener
	failure  proto.Error // why it is broken
	draining bool

	tasks    map[uint64]*task // unfinished or unanswered, by number
	lastTask uint64
	failed   uint64
	lanes    []lane // by rank
}

type opener struct {
	*wait
	proto.Open
}

func newPool(l *Leader) *pool { return &pool{l: l, tasks: map[uint64]*task{}} }

func (p *pool) planned() {
	if p.l.Spec.Mode.Pool() {
		p.lanes = make([]lane, p.l.plan.Size)
	}
}

func (p *pool) request(c *client, f wire.Frame) error {
	if !p.l.Spec.Mode.Pool() {
		return fmt.Errorf("job %s has no pool: `muster drive` and `muster serve` make one, `muster run` does not", p.l.Job)
	}
	if p.l.verdict != nil { // the agents are leaving
		return proto.Ended(*p.l.verdict)
	}
	switch m := f.Message.(type) {
	case proto.Open:
		return p.open(c, f.Call, m)
	case proto.Enlist:
		if p.state == starting && c.rank >= 0 && p.runtimes != nil {
			p.runtimes[c.rank] = m.Runtime
			p.l.step(job.Ready{Rank: c.rank})
		}
	case proto.Stage:
		if len(c.staged) > 0 && (c.staged[0].Call != f.Call || len(c.staged) >= p.l.plan.Size) {
			c.takeStaged(0) // the driver was interrupted before its Submit
		}
		f.Body.Retain()
		c.staged = append(c.staged, f)
	case proto.Submit:
		return p.submit(c, f, m)
	case proto.Withdraw:
		t := c.tasks[m.Task]
		if t == nil || t.released {
			return errors.New("the task has begun")
		}
		p.unqueue(t)
		p.closeCall(t, nil)
		p.dispatchAll()
		c.reply(f.Call, proto.OK{})
	case proto.Result:
		p.finished(c.rank, f, m)
	case proto.Item:
		return p.passItem(c, f, m)
	case proto.Output:
		return p.passOutput(c, f, m)
	case proto.OK:
		c.settle(f.Call, m)
	default:
		return fmt.Errorf("%T is not a request", m)
	}
	return nil
}

func (p *pool) open(c *client, call uint64, m proto.Open) error {
	switch {
	case p.draining:
		return errStopping
	case c.rank >= 0:
		return errors.New("a worker cannot drive its own pool: it would wait for itself")
	case m.Worker.IsZero():
		return errors.New("no worker command was given")
	case p.l.plan.Size > 0 && m.Size != 0 && m.Size != p.l.plan.Size:
		return p.wrongSize(m.Size)
	case m.Restart && p.state != unopened && p.l.engineMPI():
		return fmt.Errorf("the pool cannot restart: %w", errJoinedTwice)
	}
	w := c.await(call)
	w.withdraw = func() proto.Error {
		p.openers = slices.DeleteFunc(p.openers, func(o opener) bool { return o.wait == w })
		return proto.Error{Kind: proto.KindTimeout, Message: "the pool is not ready: " + p.l.machine.Awaited()}
	}
	ownProgram := !p.l.Spec.Program.IsZero()
	switch {
	case m.Restart && p.state != starting, p.state == unopened && !ownProgram:
		p.fail(proto.Refuse(errors.New("the pool was restarted")))
		if p.worker = m.Worker; ownProgram {
			p.worker.Args = nil // only its variables count
		}
		p.state, p.runtimes = starting, nil
		p.openers = append(p.openers, opener{w, m})
		p.l.step(job.Opened{})
	case p.state == serving || p.state == broken: // a client needs a broken pool too, to restart it
		w.answer(p.admit(c, m), nil)
	default:
		p.openers = append(p.openers, opener{w, m})
	}
	return nil
}

var errStopping = errors.New("the pool is stopping, and takes no more tasks")

func (p *pool) wrongSize(size int) error {
	return fmt.Errorf("a pool of %d was asked for, but that of job %s has %d workers", size, p.l.Job, p.l.plan.Size)
}

// admit is the reply to a client that opens a pool whose workers have started.
func (p *pool) admit(c *client, m proto.Open) any {
	if m.Size != 0 && m.Size != p.l.plan.Size {
		return proto.Refuse(p.wrongSize(m.Size))
	}
	for rank, runtime := range p.runtimes {
		if runtime != m.Runtime {
			return proto.Refuse(fmt.Errorf("this program is %s, but rank %d of the pool is %s; tasks cross only "+
				"between equal ones", m.Runtime, rank, runtime))
		}
	}
	c.trusts = p.l.attempt.number
	ignored := slices.ContainsFunc(m.Worker.Env, func(v string) bool { return !slices.Contains(p.worker.Env, v) })
	return proto.Pool{Size: p.l.plan.Size, EnvIgnored: ignored}
}

func (p *pool) starting() {
	if p.l.Spec.Mode.Pool() {
		p.state, p.runtimes = starting, make([]string, p.l.plan.Size)
	}
}

func (p *pool) serve() {
	p.state = serving
	for _, o := range p.openers {
		o.answer(p.admit(o.client, o.Open), nil)
	}
	p.openers = nil
}

func (p *pool) broke(cause job.Verdict) {
	failure := proto.Error{Kind: proto.KindRefused, Message: strings.Join(cause.Lines, "\n"), Ranks: cause.Missing}
	switch {
	case cause.Reason == job.ReasonTimeout:
		failure.Kind = proto.KindTimeout
	case cause.Culprit != nil:
		failure.Kind, failure.Rank, failure.ExitCode = proto.KindRankDied, cause.Culprit.Rank, cause.Culprit.Status()
	}
	for _, o := range p.openers {
		o.answer(failure, nil)
	}
	p.fail(failure)
	p.openers, p.failure = nil, failure
	p.failure.Message = "the pool is broken until it is restarted: " + failure.Message
	if p.state != serving && p.state != broken { // no state is lost, so the next client may try a command of its own
		p.state, p.runtimes = unopened, nil
		if !p.l.Spec.Program.IsZero() {
			p.state = broken
		}
		return
	}
	p.state = broken
	if p.l.Spec.Mode == job.Serve && cause.Reason == job.ReasonRank {
		p.l.notice(append(slices.Clone(cause.Lines), "the pool is broken until a client restarts it")...)
	}
}

// fail ends every call that is under way.
func (p *pool) fail(why proto.Error) {
	for _, t := range p.tasks {
		if !t.answered {
			t.driver.trusts = noAttempt
		}
		p.closeCall(t, &why)
	}
	p.dropTasks()
	p.checkDrained()
}

func (p *pool) dropTasks() {
	for _, t := range p.tasks {
		t.dropBodies()
	}
	clear(p.tasks)
	clear(p.lanes)
}

func (p *pool) drain() {
	p.draining = true
	p.checkDrained()
}

func (p *pool) checkDrained() {
	if !p.draining {
		return
	}
	for _, t := range p.tasks {
		if t.abandoned.IsZero() || !t.answered && !t.driver.gone {
			return
		}
	}
	p.l.step(job.Drained{})
}
