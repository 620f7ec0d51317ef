// Package pool decides what a pool of workers does: who may drive it, the one order of its tasks, and what becomes of
// a task that fails or is interrupted. It is a state machine that takes events and returns actions, with no I/O,
// goroutines or clock. testdata has the orders of events as text.
//
// Starting and stopping workers, and what a dead one means, are for the job's machine. This one asks it, and hears
// its decisions.
package pool

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

type state string

const (
	unopened  state = "unopened" // there are no workers, and the next client may name their command
	starting  state = "starting"
	serving   state = "serving"
	pausing   state = "pausing" // for a repair: it assigns no more tasks
	repairing state = "repairing"
	broken    state = "broken"
)

// Config is what a pool starts with.
type Config struct {
	Job       string
	Role      job.Role
	FailGrace time.Duration
	Log       *slog.Logger
	// Awaited says in words what keeps the workers from being ready. CanRestart says why not, if they cannot.
	Awaited    func() string
	CanRestart func() error
	Obstacle   func() string // to a repair, if there is one
}

// Machine is the state of one pool. Feed it events with Step, carry out the actions that come back, and send a
// job.Tick when Deadline comes.
type Machine struct {
	Config
	now     time.Time
	actions []Action
	timers  timers

	state        state
	attempt      int
	incarnations []int       // by rank
	repaired     int         // the attempt up to which clients have been told who was replaced
	command      job.Command // as a client named it
	runtimes     []string    // of each worker that has enlisted
	openers      []Request   // that wait for the workers
	failure      proto.Error // why it is broken
	draining     bool
	verdict      *job.Verdict

	drivers           map[Client]*driver
	workers           []worker         // by rank
	tasks             map[uint64]*task // unfinished or unanswered, by number
	submitted, failed uint64
}

// driver is all that is known of a client that has opened the pool.
type driver struct {
	id      Client
	gone    bool
	attempt int              // whose workers it takes to be alive; noAttempt once a call has told it otherwise
	tasks   map[uint64]*task // by call
	staged  []Request
	unacked map[uint64]unacked // by the call of what it was sent
	sent    uint64
}

const noAttempt = -1

var errStopping = errors.New("the pool is stopping, and takes no more tasks")

// New returns a pool that has no workers yet.
func New(config Config) *Machine {
	return &Machine{Config: config, state: unopened, drivers: map[Client]*driver{}, tasks: map[uint64]*task{}}
}

// Step takes one event, which the leader learnt of at now, and returns what to do about it.
func (m *Machine) Step(now time.Time, event any) []Action {
	m.now, m.actions = now, nil
	switch e := event.(type) {
	case Request:
		if err := m.request(e); err != nil {
			m.reply(e, proto.AsError(err))
		}
	case Detached:
		m.detached(e.Client)
	case job.Planned:
		if m.workers == nil { // later plans only move ranks
			m.workers = make([]worker, e.Plan.Size)
		}
	case job.Start:
		if !e.InPlace {
			m.becomeStarting()
			m.runtimes = make([]string, len(m.workers))
		}
		m.started(e.View)
	case job.Died:
		m.died(e.Cause)
	case job.Serving:
		m.becomeServing()
	case job.Broken:
		m.becomeBroken(e.Cause)
	case job.Drain:
		m.draining = true
	case job.Clear:
		m.stopAwaitingOutputAcks()
	case job.End:
		m.verdict = &e.Verdict
		m.dropTasks()
	case job.Tick:
		m.tick()
	}
	if m.state == pausing {
		m.advanceRepair()
	}
	if m.draining && m.drained() {
		m.do(Tell{job.Drained{Role: m.Role.Name}})
	}
	return m.actions
}

func (m *Machine) do(action Action) {
	if m.actions == nil {
		m.actions = make([]Action, 0, 4) // enough for most steps
	}
	m.actions = append(m.actions, action)
}

func (m *Machine) reply(r Request, message any) {
	m.do(Send{To: r.From, Call: r.Call, Message: message})
}

func (m *Machine) free(body Body) {
	if body != nil {
		m.do(Free{body})
	}
}

// request handles one. An error is its reply.
func (m *Machine) request(r Request) error {
	if m.verdict != nil {
		m.free(r.Body)
		return proto.Ended(*m.verdict)
	}
	switch message := r.Message.(type) { // these keep the body
	case proto.Stage:
		m.stage(r)
		return nil
	case proto.Submit:
		return m.submit(r, message)
	case proto.Result:
		m.finished(r, message)
		return nil
	}
	defer m.free(r.Body)
	switch message := r.Message.(type) {
	case proto.Open:
		return m.open(r, message)
	case proto.Enlist:
		if (m.state == starting || m.state == repairing) && r.Process.Rank != job.Nobody && m.runtimes != nil {
			m.runtimes[r.Process.Rank] = message.Runtime
			m.do(Tell{job.Ready{Process: r.Process}})
		}
	case proto.Overlap:
		m.overlap(r.Process.Rank, r.Call)
	case proto.Withdraw:
		return m.withdraw(r, message.Task)
	case proto.BufferFull:
		m.failBehind(m.driver(r.From).tasks[message.Task])
	case proto.Cancel:
		m.cancel(r)
	case proto.Item:
		return m.passItem(r, message)
	case proto.Output:
		return m.pass(m.drivers[Client(message.Driver)], r, nil, proto.Output{Stderr: message.Stderr})
	case proto.OK:
		m.acknowledge(m.drivers[r.From], r.Call, message)
	default:
		return fmt.Errorf("%T is not a request", message)
	}
	return nil
}

func (m *Machine) driver(id Client) *driver {
	if m.drivers[id] == nil {
		m.drivers[id] = &driver{id: id, attempt: noAttempt, tasks: map[uint64]*task{}, unacked: map[uint64]unacked{}}
	}
	return m.drivers[id]
}

// detached forgets a client. Its tasks still run, since a driver may submit and exit; their results go nowhere.
func (m *Machine) detached(id Client) {
	m.openers = slices.DeleteFunc(m.openers, func(r Request) bool { return r.From == id })
	if d := m.drivers[id]; d != nil {
		d.gone = true
		delete(m.drivers, id)
		m.refuseUnacked(d, func(unacked) bool { return true })
		m.takeStaged(d, 0)
	}
}

func (m *Machine) opener(r Request) int {
	return slices.IndexFunc(m.openers, func(o Request) bool { return o.From == r.From && o.Call == r.Call })
}

func (m *Machine) cancel(r Request) {
	if i := m.opener(r); i >= 0 {
		m.openers = slices.Delete(m.openers, i, i+1)
		m.reply(r, proto.Error{Kind: proto.KindTimeout, Message: "the pool is not ready: " + m.Awaited()})
	} else if d := m.drivers[r.From]; d != nil && d.tasks[r.Call] != nil {
		m.timeOut(d.tasks[r.Call], "was interrupted")
	}
}

func (m *Machine) open(r Request, open proto.Open) error {
	switch {
	case m.draining:
		return errStopping
	case r.Process.Rank != job.Nobody:
		return errors.New("a worker cannot drive its own pool: it would wait for itself")
	case open.Worker.IsZero():
		return errors.New("no worker command was given")
	case m.opener(r) >= 0:
		return proto.ErrCallInUse
	case len(m.openers) >= proto.MaxWaits:
		return fmt.Errorf("%d clients are waiting for the pool already", proto.MaxWaits)
	}
	if err := m.checkSize(open.Size); err != nil {
		return err
	}
	if open.Repair {
		var err error
		if open.Restart, err = m.openToRepair(); err != nil {
			return err
		}
	}
	if open.Restart && m.state != unopened {
		if err := m.CanRestart(); err != nil {
			return fmt.Errorf("the pool cannot restart: %w", err)
		}
	}
	ownCommand := !m.Role.Command.IsZero()
	if open.Restart && m.state != starting || m.state == unopened && !ownCommand {
		m.command = open.Worker
		if ownCommand {
			m.command.Args = nil // only its variables count
		}
		m.becomeStarting()
		m.do(Tell{job.Opened{Role: m.Role.Name}})
	}
	if m.state == serving || m.state == broken { // a client needs a broken pool too, to restart it
		m.admit(r)
	} else {
		m.openers = append(m.openers, r)
	}
	return nil
}

func (m *Machine) checkSize(size int) error {
	if size != 0 && m.workers != nil && size != len(m.workers) {
		return fmt.Errorf("a pool of %d was asked for, but that of job %s has %d workers", size, m.Job, len(m.workers))
	}
	return nil
}

// admit answers a client that opens a pool whose workers have started.
func (m *Machine) admit(r Request) {
	open := r.Message.(proto.Open)
	if err := m.checkSize(open.Size); err != nil {
		m.reply(r, proto.Refuse(err))
		return
	}
	if rank := slices.IndexFunc(m.runtimes, func(runtime string) bool { return runtime != open.Runtime }); rank >= 0 {
		m.reply(r, proto.Refuse(fmt.Errorf("this program is %s, but rank %d of the pool is %s; tasks cross only "+
			"between equal ones", open.Runtime, rank, m.runtimes[rank])))
		return
	}
	var replaced job.RankSet
	if failure := m.firstDeath(); open.Repair && failure != nil { // during the repair
		m.reply(r, *failure)
		return
	} else if open.Repair {
		replaced = m.replacedSince(m.repaired, job.Share{Count: len(m.workers)}.Ranks())
	}
	m.driver(r.From).attempt = m.attempt
	ignored := slices.ContainsFunc(open.Worker.Env, func(v string) bool {
		return !slices.Contains(m.command.Env, v) && !strings.HasPrefix(v, proto.EnvWarmImports+"=")
	})
	m.reply(r, proto.Pool{Size: len(m.workers), EnvIgnored: ignored, Replaced: replaced})
}

func (m *Machine) become(next state) {
	m.state = next
	m.Log.Debug("pool", "state", next)
}

func (m *Machine) becomeStarting() {
	m.failTasks(proto.Refuse(errors.New("the pool was restarted")))
	m.runtimes = nil
	m.become(starting)
}

func (m *Machine) becomeServing() {
	m.become(serving)
	for _, r := range m.openers {
		m.admit(r)
	}
	m.openers = nil
	if m.dead() == nil {
		m.repaired = m.attempt
	}
	m.dispatchAll()
}

func (m *Machine) becomeBroken(cause job.Verdict) {
	failure := failureOf(cause)
	for _, r := range m.openers {
		m.reply(r, failure)
	}
	m.failTasks(failure)
	m.openers, m.failure = nil, failure
	m.failure.Message = "the pool is broken until it is restarted: " + failure.Message
	if m.state != starting && m.state != unopened {
		m.become(broken)
		return
	}
	m.runtimes = nil
	if m.Role.Command.IsZero() { // no state is lost, so the next client may try a command of its own
		m.become(unopened)
	} else {
		m.become(broken)
	}
}

// drained reports whether no task is left that anybody will see finish.
func (m *Machine) drained() bool {
	for _, t := range m.tasks {
		if t.abandonedAt.IsZero() || !t.answered && !t.driver.gone {
			return false
		}
	}
	return true
}

// RunsNoMore reports whether a rank has no task, and will never be given one.
func (m *Machine) RunsNoMore(rank int) bool {
	_, busy := m.Doing(rank)
	return m.draining && !busy && len(m.workers[rank].queued) == 0
}

// Command is the workers' command, if a client named it, and the variables that the client added.
func (m *Machine) Command() job.Command { return m.command }

// Summary is what a pool tells of itself.
type Summary struct {
	Unfinished        int
	Submitted, Failed uint64
	Broken, Ready     bool
	Remark            string // why it does nothing, if it has no tasks
}

// Summary describes the pool as it is now.
func (m *Machine) Summary() Summary {
	s := Summary{Unfinished: len(m.tasks), Submitted: m.submitted, Failed: m.failed, Broken: m.state == broken}
	s.Ready = m.workers != nil && !m.draining && (m.state == serving || m.state == unopened)
	switch death := m.firstDeath(); {
	case death != nil && m.state != broken:
		s.Broken, s.Ready = true, false
		s.Remark, _, _ = strings.Cut(death.Message, "\n")
	case m.state == broken:
		s.Remark, _, _ = strings.Cut(m.failure.Message, "\n")
	case m.state == unopened:
		s.Remark = "the pool awaits its first client"
	case m.state == serving && len(m.tasks) == 0:
		s.Remark = "the pool is idle"
	}
	return s
}
