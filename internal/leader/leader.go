// Package leader holds what a job has only one of. It drives the two state machines, the job's (package lifecycle)
// and each pool's (package pool), keeps the stores, and moves frames. It decides nothing, and starts no process. Every
// agent, the one in the same process too, reaches it through messages.
//
// All state belongs to one loop. Each link has a goroutine that posts its frames there, and sending never blocks,
// so no peer can hold the leader up.
package leader

import (
	"context"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/job/lifecycle"
	"github.com/muster/muster/internal/loop"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// goodbyeTime is how long the leader waits for agents to hang up after the verdict.
const goodbyeTime = 2 * time.Second

// Config is what a leader starts with.
type Config struct {
	Spec     job.Spec
	Job      string       // the id
	Host     string       //
	Listener net.Listener // for the other agents; nil if there are none
	Secret   func(wire.Role) ([]byte, error)
	Log      *slog.Logger
	Succeeds *Predecessor // nil for the job's first leader
}

// Leader leads one job.
type Leader struct {
	Config
	loop    *loop.Loop
	done    chan struct{}
	started time.Time

	lifecycle *lifecycle.Machine
	events    []job.Event // for the lifecycle; the first is being handled
	alarm     *time.Timer
	deadline  time.Time

	agents     map[int]*conn // by node
	acking     []*conn       // that have acknowledgements to be sent
	clients    map[pool.Client]*client
	lastClient pool.Client

	whole      job.Plan // of all gangs; its Size is 0 until all agents have joined
	gangs      []*gang
	bridges    map[*bridge]bool          // that have a member
	singles    map[string]int            // the node of each role that is one process
	successors proto.Successors          // as last published
	allowed    atomic.Pointer[addresses] // for the frameworks' servers, which outlast a move to a spare
	mpi        mpiWorlds
	verdict    *job.Verdict
	probes     probes
	tracer     tracer
	showsWait  bool // the user has been told of one that still lasts
}

// Start runs a leader, and returns the link for the agent in this process.
func Start(config Config) (*Leader, wire.Link) {
	now := time.Now()
	l := &Leader{
		Config: config, loop: loop.New(), done: make(chan struct{}), started: now,
		lifecycle: lifecycle.New(config.Spec, config.Log, now),
		agents:    map[int]*conn{}, clients: map[pool.Client]*client{}, singles: map[string]int{},
		bridges: map[*bridge]bool{}, probes: probes{open: map[uint64]*probe{}}, mpi: newMPIWorlds(config.Succeeds),
	}
	if from := l.Succeeds; from != nil {
		l.lifecycle = lifecycle.Succeed(l.Spec, l.Log, now, from.Succession, from.Cause, from.Exited)
	}
	for _, role := range l.Spec.Gangs() {
		l.addGang(role)
	}
	l.deadline = now.Add(checkInterval)
	l.alarm = l.loop.After(checkInterval, l.tick)
	l.loop.After(checkInterval, l.checkStalls)
	ours, theirs := wire.Pipe()
	go l.serveAgent(ours)
	go l.run()
	return l, theirs
}

func (l *Leader) run() {
	defer close(l.done)
	l.loop.Run()
	l.alarm.Stop()
	for _, g := range l.gangs {
		g.attempt.close()
	}
	l.tracer.Close()
	l.stepPools(job.End{})
	for _, agent := range l.agents {
		agent.link.Close()
	}
	for _, c := range l.clients {
		c.conn.link.Close()
	}
	ctx, cancel := context.WithTimeout(context.Background(), goodbyeTime)
	defer cancel()
	for _, c := range l.clients { // without the verdict, a user would take the leader for lost
		if link, remote := c.conn.link.(*wire.Conn); remote && c.conn.isUser() {
			select {
			case <-link.Done():
			case <-ctx.Done():
			}
		}
	}
}

// Wait returns when the leader has ended.
func (l *Leader) Wait() { <-l.done }

// step feeds the job's machine. An action may cause another event, which then waits its turn.
func (l *Leader) step(event job.Event) {
	l.events = append(l.events, event)
	if len(l.events) > 1 {
		return
	}
	for ; len(l.events) > 0; l.events = l.events[1:] {
		for _, action := range l.lifecycle.Step(time.Now(), l.events[0]) {
			l.act(action)
		}
	}
	l.wakeBy(l.lifecycle.Deadline())
	l.publishSuccession()
}

// wakeBy only ever brings the alarm forward. A tick that comes too early does no harm.
func (l *Leader) wakeBy(deadline time.Time) {
	if !deadline.IsZero() && (l.deadline.IsZero() || deadline.Before(l.deadline)) {
		l.deadline = deadline
		l.alarm.Reset(time.Until(deadline))
	}
}

func (l *Leader) tick() {
	l.deadline = time.Time{}
	if next := l.lifecycle.Deadline(); next.IsZero() || next.After(time.Now()) {
		l.wakeBy(next)
	} else {
		l.step(job.Tick{})
	}
	l.stepPools(job.Tick{})
}

func (l *Leader) act(action job.Action) {
	switch a := action.(type) {
	case job.Planned:
		l.planned(a)
	case job.Start:
		if g := l.gangOf(a.View.Role); g != nil {
			g.start(a)
		} else {
			l.singles[a.View.Role] = a.View.Shares[0].Node.Index
			l.sendToRole(a.View.Role, a.View.Local(a.View.Shares[0]))
		}
	case job.Signal:
		l.sendToRole(a.Role, a)
	case job.Dismiss:
		l.sendToRole(a.Role, a)
	case job.Clear:
		if g := l.gangOf(a.Role); g != nil {
			g.stepPool(a)
		}
		l.sendToRole(a.Role, a)
	case job.Hurry:
		l.broadcast(a)
	case job.Gone:
		l.gangOf(a.Exit.Role).gone(a.Exit)
	case job.Finished:
		l.gangOf(a.Role).finish()
	case job.Removed:
		l.gangOf(a.Role).remove()
	case job.Interrupt:
		l.gangOf(a.Role).interrupt(proto.Interrupted(a.Cause))
	case job.Resume:
		l.gangOf(a.Role).resume()
	case job.Admit:
		g := l.gangOf(a.Role)
		g.answerHeld(a.Ranks, proto.Entered{Attempt: g.attempt.view.Attempt, Plain: a.Plain, Recovered: a.Recovered}, nil)
	case job.Release:
		l.gangOf(a.Role).release(a)
	case job.Serving:
		l.gangOf(a.Role).stepPool(a)
	case job.Died:
		l.gangOf(a.Role).stepPool(a)
	case job.Broken:
		l.gangOf(a.Role).stepPool(a)
	case job.Drain:
		l.gangOf(a.Role).stepPool(a)
	case job.Check:
		l.agents[a.Node].tell(a)
	case job.StandBy:
		for _, g := range l.gangs {
			g.standBy(l.agents[a.Node])
		}
	case job.Record:
		if l.Spec.FailsOver() { // any agent may come to speak
			l.broadcast(a)
		} else {
			l.announce(a)
		}
	case job.Notice:
		l.announce(a)
	case job.End:
		l.stepPools(a)
		l.end(a.Verdict)
	}
}

func (l *Leader) broadcast(message any) {
	for _, agent := range l.agents {
		agent.tell(message)
	}
}

func (l *Leader) planned(a job.Planned) {
	g := l.gangOf(a.Role)
	if g == nil {
		l.whole = a.Plan
		l.tracer.open(l)
		return
	}
	if g.plan.Size == 0 {
		g.timeline.addTracks(a.Plan)
	}
	g.plan = a.Plan
	g.stepPool(a)
}

// sendToRole reaches the agents that have a part in a role.
func (l *Leader) sendToRole(name string, message any) {
	if g := l.gangOf(name); g != nil {
		g.tellAgents(message)
	} else if agent := l.agents[l.singles[name]]; agent != nil {
		agent.tell(message)
	}
}

// announce sends what is for the user to the agents that print it.
func (l *Leader) announce(message any) {
	for _, agent := range l.agents {
		if agent.join.Speaks {
			agent.tell(message)
		}
	}
}

func (l *Leader) notice(lines ...string) { l.announce(job.Notice{Lines: lines}) }

// end tells the leader's own agent first: an MPI launcher kills every agent as soon as one exits with a failure,
// and the verdict must be printed by then.
func (l *Leader) end(v job.Verdict) {
	l.verdict = &v
	if err := l.tracer.finish(v); err != nil {
		l.notice("the trace is not whole: " + err.Error())
	}
	if l.Listener != nil {
		l.Listener.Close()
	}
	for _, c := range l.clients {
		l.tellVerdict(c)
	}
	if own := l.agents[0]; own != nil {
		own.sayGoodbye(v)
		l.loop.After(goodbyeTime, l.dismissAgents)
	} else {
		l.dismissAgents()
	}
}

func (l *Leader) dismissAgents() {
	for _, agent := range l.agents {
		agent.sayGoodbye(*l.verdict)
	}
	if len(l.agents) == 0 {
		l.loop.Stop()
	}
	l.loop.After(goodbyeTime, l.loop.Stop)
}

// receive handles a frame from an agent, or from a user on another host.
func (l *Leader) receive(from *conn, f wire.Frame) {
	defer l.sendAcks()
	defer f.Body.Release()
	if f.Client != 0 {
		l.fromClient(from, f, 0)
		return
	}
	if !l.speaksFor(from, f.Message) {
		return
	}
	switch m := f.Message.(type) {
	case proto.Batch:
		for _, request := range m.Requests {
			l.fromClient(from, request.Frame(), request.Age)
		}
	case proto.Watch:
		if g := l.gangOf(m.Role); g != nil {
			g.attempt.watch(from)
		}
	case proto.Probed:
		l.probes.answered(from, f.Call, m)
	case proto.Watching:
		from.watching[m.Role] = m
	case job.Notice:
		l.announce(m)
	case job.Raised:
		l.step(m)
		if g := l.gangOf(m.Process.Role); g != nil {
			g.stalls.raised(from, m.Process)
		}
	case job.Exited:
		if g := l.gangOf(m.Exit.Role); g != nil {
			g.findHoldup(m.Exit)
		}
		l.step(m)
		if l.Spec.Gang().Kind == job.External && l.verdict == nil { // that agent's only rank has left, and so does it
			from.sayGoodbye(job.Verdict{Reason: job.ReasonOK})
			l.remove(from)
		}
	case job.Event:
		l.step(m)
	}
}
