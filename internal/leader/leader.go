// Package leader holds what a job has only one of: its state machine, its members, its store and the order of its
// tasks. It starts no process. Every agent, the one in the same process too, reaches it through messages.
//
// All state belongs to one loop. Each link has a goroutine that posts its frames there, and sending never blocks,
// so no peer can hold the leader up.
package leader

import (
	"context"
	"net"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/loop"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// farewellTime is how long the leader waits for agents to hang up after the verdict.
const farewellTime = 2 * time.Second

// Config is what a leader starts with.
type Config struct {
	Spec     job.Spec
	Job      string       // the id
	Host     string       //
	Launch   string       // the engine's name for this launch, if it has one
	Listener net.Listener // for the other agents; nil if there are none
	Secret   func(wire.Role) ([]byte, error)
}

// Leader leads one job.
type Leader struct {
	Config
	loop    *loop.Loop
	done    chan struct{}
	started time.Time

	machine  *job.Machine
	events   []job.Event // the first is being handled
	alarm    *time.Timer
	deadline time.Time

	seats   map[int]*seat
	plan    job.Plan // its Size is 0 until all have joined
	attempt *attempt
	pool    *pool
	patrol  patrol
	verdict *job.Verdict

	timeline   timeline
	surveys    map[uint64]*survey
	lastSurvey uint64

	clients    map[uint64]*client
	lastClient uint64
	unplaced   []func() // answers to the ranks that came before the plan
}

// Start runs a leader, and returns the link for the agent in this process.
func Start(config Config) (*Leader, wire.Link) {
	now := time.Now()
	l := &Leader{
		Config: config, loop: loop.New(), done: make(chan struct{}), started: now,
		machine: job.NewMachine(config.Spec, now),
		seats:   map[int]*seat{}, clients: map[uint64]*client{}, surveys: map[uint64]*survey{},
	}
	l.attempt, l.pool = newAttempt(0), newPool(l)
	l.alarm = l.loop.After(patrolInterval, func() { l.deadline = time.Time{}; l.step(job.Tick{}) })
	l.loop.After(patrolInterval, l.goOnPatrol)
	ours, theirs := wire.Pipe()
	go l.serveAgent(ours)
	go l.run()
	return l, theirs
}

func (l *Leader) run() {
	defer close(l.done)
	l.loop.Run()
	l.alarm.Stop()
	l.attempt.close()
	l.timeline.Close()
	l.pool.dropTasks()
	for _, s := range l.seats {
		s.link.Close()
	}
	for _, c := range l.clients {
		c.seat.link.Close()
	}
	ctx, cancel := context.WithTimeout(context.Background(), farewellTime)
	defer cancel()
	for _, c := range l.clients { // without its last word, a user would take the leader for lost
		if conn, remote := c.seat.link.(*wire.Conn); remote && c.seat.isUser() {
			select {
			case <-conn.Done():
			case <-ctx.Done():
			}
		}
	}
}

// Wait returns when the leader has ended.
func (l *Leader) Wait() { <-l.done }

// step feeds the machine. An action may cause another event, which then waits its turn.
func (l *Leader) step(event job.Event) {
	if l.events = append(l.events, event); len(l.events) > 1 {
		return
	}
	for ; len(l.events) > 0; l.events = l.events[1:] {
		for _, action := range l.machine.Step(time.Now(), l.events[0]) {
			l.act(action)
		}
	}
	if next := l.machine.Deadline(); !next.IsZero() && !next.Equal(l.deadline) {
		l.deadline = next
		l.alarm.Reset(time.Until(next))
	}
}

func (l *Leader) act(action job.Action) {
	switch a := action.(type) {
	case job.Planned:
		l.planned(a.Plan)
	case job.Start:
		l.startAttempt(a.Attempt)
	case job.StartDriver:
		l.seats[0].send(a)
	case job.Gone:
		l.gone(a.Exit)
	case job.Serving:
		l.pool.serve()
	case job.Broken:
		l.pool.broke(a.Cause)
	case job.Drain:
		l.pool.drain()
	case job.End:
		l.end(a.Verdict)
	case job.Notice:
		l.announce(a)
	case job.Clear:
		l.pool.stopWaitingForDrivers()
		l.broadcast(a)
	default:
		l.broadcast(a)
	}
}

func (l *Leader) broadcast(message any) {
	for _, s := range l.seats {
		s.send(message)
	}
}

// announce sends what is for the user to the agents that print it.
func (l *Leader) announce(message any) {
	for _, s := range l.seats {
		if s.join.Speaks {
			s.send(message)
		}
	}
}

func (l *Leader) notice(lines ...string) { l.announce(job.Notice{Lines: lines}) }

// end tells the leader's own agent first: an MPI launcher kills every agent as soon as one exits with a failure,
// and the verdict must be printed by then.
func (l *Leader) end(v job.Verdict) {
	l.verdict = &v
	l.closeTimeline(v)
	if l.Listener != nil {
		l.Listener.Close()
	}
	for _, c := range l.clients {
		l.sayLastWord(c)
	}
	if own := l.seats[0]; own != nil {
		own.farewell(v)
		l.loop.After(farewellTime, l.dismissAgents)
	} else {
		l.dismissAgents()
	}
}

func (l *Leader) dismissAgents() {
	for _, s := range l.seats {
		s.farewell(*l.verdict)
	}
	if len(l.seats) == 0 {
		l.loop.Stop()
	}
	l.loop.After(farewellTime, l.loop.Stop)
}

func (l *Leader) fromAgent(s *seat, f wire.Frame) {
	defer f.Body.Release()
	if f.Client != 0 {
		l.fromClient(s, f)
		return
	}
	if !l.credible(s, f.Message) {
		return
	}
	switch m := f.Message.(type) {
	case job.Exited:
		l.step(m)
		if l.Spec.Mode == job.Join && l.verdict == nil { // that agent's only rank has left, and so does it
			s.farewell(job.Verdict{Reason: job.ReasonOK})
			l.vacate(s)
		}
	case job.Event:
		l.step(m)
	case proto.Probed:
		l.probed(s, f.Call, m)
	case job.Notice:
		l.announce(m)
	}
}
