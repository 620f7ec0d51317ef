package leader

import (
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// What clients may make the leader hold. docs/limits.md lists these with the others.
const (
	maxClients     = 16 * job.MaxRanksPerNode // of one agent
	maxInspections = 4                        // of one client
)

// client is one connection of a rank, a driver or a command, as its agent passes it on.
type client struct {
	job.Process // its Rank is job.Nobody unless it is one
	id          pool.Client
	conn        *conn
	number      uint32 // the agent's name for it
	gone        bool

	waits       map[uint64]*wait // by call
	waitBytes   int              // what their keys take up
	inspections int              // that are under way
	output      *outputMerger    // of a driver, once tasks have printed
	execCall    uint64           // of its Exec
	peer        *client          // to which all its frames go, after that
	breakpoint  *breakpoint
	debugger    *debugger
}

func (c *client) send(f wire.Frame) {
	if !c.gone {
		f.Client = c.number
		c.conn.send(f)
	}
}

func (c *client) reply(call uint64, message any) { c.send(wire.Frame{Message: message, Call: call}) }

// ack replies with OK, in one message with the others to the same agent.
func (l *Leader) ack(c *client, call uint64) {
	if c.conn.isUser() {
		c.reply(call, proto.OK{})
		return
	}
	if c.conn.acks == nil {
		l.acking = append(l.acking, c.conn)
	}
	c.conn.acks = append(c.conn.acks, proto.Call{Client: c.number, Number: call})
}

// fromClient handles a request that was made age ago.
func (l *Leader) fromClient(from *conn, f wire.Frame, age time.Duration) {
	c := from.clients[f.Client]
	_, detaching := f.Message.(proto.Detach)
	var err error
	switch {
	case c == nil && !detaching:
		err = l.attach(from, f, age)
	case c == nil:
	case detaching:
		l.detach(c)
	case c.peer != nil:
		c.peer.send(f)
	default:
		err = l.serve(c, f, time.Now().Add(-age))
	}
	if err != nil {
		from.send(wire.Frame{Message: proto.AsError(err), Call: f.Call, Client: f.Client})
	}
}

func (l *Leader) attach(from *conn, f wire.Frame, age time.Duration) error {
	if len(from.clients) >= maxClients {
		return fmt.Errorf("this agent has %d clients already", maxClients)
	}
	l.lastClient++
	c := &client{Process: job.Process{Rank: job.Nobody}, id: l.lastClient, conn: from, number: f.Client}
	switch m := f.Message.(type) {
	case proto.Hello:
		if m.Version != wire.Version {
			return fmt.Errorf("this program speaks version %d of muster's protocol, and the job "+
				"version %d: use one release of muster for both", m.Version, wire.Version)
		}
		if m.Rank >= 0 {
			c.Process = l.attempt.view.Resolve(m.Rank, m.Attempt)
			c.Role = l.Spec.Gang().Name // which a view does not have before the first attempt
			l.timeline.heardFrom(m.Rank, age)
		}
		l.greet(c, f.Call)
	case proto.AgentStarted:
		c.peer = l.clients[pool.Client(m.Ticket)]
		if c.peer == nil || c.peer.execCall == 0 || c.peer.peer != nil {
			c.reply(0, proto.Detach{})
			return nil
		}
		c.peer.peer = c
		c.peer.reply(c.peer.execCall, proto.OK{})
	default:
		return errors.New("the first request must be Hello")
	}
	from.clients[c.number], l.clients[c.id] = c, c
	l.tellVerdict(c)
	return nil
}

func (l *Leader) greet(c *client, call uint64) {
	switch {
	case call == 0: // its agent has answered
	case c.Rank != job.Nobody && l.plan.Size == 0:
		w := c.await(call, time.Now())
		w.withdraw = func() proto.Error {
			return proto.Error{Kind: proto.KindTimeout, Message: l.lifecycle.Awaited(), Ranks: l.lifecycle.Absent()}
		}
		l.unplaced = append(l.unplaced, w)
	default:
		c.reply(call, l.place(c))
	}
}

// tellVerdict sends the verdict, if there is one yet, to a client that has no agent to do so.
func (l *Leader) tellVerdict(c *client) {
	if l.verdict != nil && c.conn.isUser() {
		c.reply(0, proto.Ended(*l.verdict))
	}
}

func (l *Leader) place(c *client) proto.Place {
	return proto.Place{
		Job: l.Job, Name: l.Spec.Name, Mode: l.Spec.Mode, Host: l.Host, Age: time.Since(l.started), Command: l.Spec.Command(),
		Nodes: l.Spec.Nodes, Size: l.plan.Size, Rank: c.Rank,
	}
}

func (l *Leader) detach(c *client) {
	c.gone = true
	delete(c.conn.clients, c.number)
	delete(l.clients, c.id)
	l.attempt.noteCollective(c, proto.Waiting{})
	for _, w := range c.waits {
		w.answer(w.withdraw(), nil)
	}
	if c.peer != nil {
		c.peer.reply(0, proto.Detach{})
	}
	l.breakpoints.detached(c)
	l.stepPool(pool.Detached{Client: c.id})
}

// serve handles a request. An error is its reply.
func (l *Leader) serve(c *client, f wire.Frame, since time.Time) error {
	a := l.attempt
	if _, cancels := f.Message.(proto.Cancel); cancels {
		if w := c.waits[f.Call]; w != nil && w.inBarrier {
			l.cancelArrival(w)
		} else if w != nil {
			w.answer(w.withdraw(), nil)
		} else if l.pool != nil {
			l.stepPool(pool.Request{From: c.id, Call: f.Call, Message: f.Message})
		}
		return nil
	}
	if c.Rank != job.Nobody && !a.view.Has(c.Process) {
		return fmt.Errorf("the job has no rank %d of attempt %d now", c.Rank, c.Incarnation)
	}
	switch f.Message.(type) {
	case proto.StoreRequest, proto.Locate:
		if a.interrupted != nil && c.Rank != job.Nobody {
			return *a.interrupted
		}
	}
	switch m := f.Message.(type) {
	case wire.TooLarge:
		return m
	case proto.Enter, proto.Leave:
		return l.serveRecoverable(c, f.Call, m)
	case proto.Barrier:
		return l.arrive(c, f.Call, m.Space, since)
	case proto.StoreRequest:
		return l.serveStore(c, f, m.In())
	case proto.Locate:
		peers := proto.Peers{Ports: l.Spec.Ports, Blocks: a.blocks}
		if c.Rank != job.Nobody {
			peers.Key = a.key
		} else { // a pool may not have begun
			peers.Blocks = l.blocks(l.addresses())
		}
		c.reply(f.Call, peers)
	case proto.Waiting:
		a.noteCollective(c, m)
		l.abortOrphanedWait(c)
	case proto.Heartbeat:
		a.watchdog.heartbeats, a.watchdog.moved = true, true
	case proto.Advanced:
		a.watchdog.advanced()
	case proto.Inspect:
		return l.serveInspect(c, f.Call, m)
	case proto.Stop:
		l.step(job.StopAsked{Now: m.Now})
	case proto.Debug, proto.Prompt, proto.Answer, proto.StopCommand:
		return l.breakpoints.serve(c, f)
	case proto.Exec:
		return l.exec(c, f.Call, m.Node)
	default:
		return l.servePool(c, f)
	}
	return nil
}

func (l *Leader) serveInspect(c *client, call uint64, m proto.Inspect) error {
	if c.inspections >= maxInspections {
		return fmt.Errorf("%d inspections of this client are under way already", maxInspections)
	}
	var only *conn
	if m.Own {
		only = c.conn
	}
	c.inspections++
	l.inspectWith(proto.Probe{Depth: m.Depth, Collectives: true}, only, func(s snapshot) {
		c.inspections--
		c.reply(call, s.public())
	})
	return nil
}

func (l *Leader) exec(c *client, call uint64, node int) error {
	agent := l.agents[node]
	switch {
	case c.execCall != 0 || call == 0:
		return errors.New("a client may start one agent")
	case agent == nil || l.Spec.Gang().Kind == job.External:
		return fmt.Errorf("node %d of the job cannot start processes", node)
	}
	c.execCall = call
	agent.tell(proto.StartAgent{Ticket: uint64(c.id)})
	return nil
}
