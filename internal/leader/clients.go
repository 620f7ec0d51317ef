package leader

import (
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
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
	job.Process       // its Rank is job.Nobody unless it is one
	gang        *gang // that it belongs to, or asks about; nil if it names none, and none is implied
	named       bool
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
	bridge      *bridge // which all its requests are about
	position    int     // in that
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
		if err := l.identify(c, m); err != nil {
			return err
		}
		if c.Rank != job.Nobody {
			c.gang.timeline.heardFrom(m.Rank, age)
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

func (l *Leader) identify(c *client, hello proto.Hello) (err error) {
	c.gang, c.named = l.impliedGang(), hello.Role != "" || hello.Rank >= 0
	if hello.Role != "" {
		c.gang, err = l.findGang(hello.Role)
	} else if c.gang == nil && hello.Rank >= 0 {
		err = l.nameARole(hello)
	}
	if err == nil && hello.Rank >= 0 {
		c.Process = c.gang.attempt.view.Resolve(hello.Rank, hello.Attempt)
	}
	return err
}

func (l *Leader) greet(c *client, call uint64) {
	switch {
	case call == 0: // its agent has answered
	case c.Rank != job.Nobody && l.whole.Size == 0:
		w := c.await(call, time.Now())
		w.withdraw = func() proto.Error {
			return proto.Error{Kind: proto.KindTimeout, Message: c.gang.awaited(), Ranks: l.lifecycle.Absent()}
		}
		c.gang.unplaced = append(c.gang.unplaced, w)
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
	place := proto.Place{
		Job: l.Job, Name: l.Spec.Name, Mode: l.Spec.Mode, Host: l.Host, Age: time.Since(l.started), Command: l.Spec.Command(),
		Nodes: l.Spec.Nodes, Size: l.whole.Size, Rank: c.Rank,
	}
	if c.named {
		place.Role, place.Size = c.gang.role.Name, c.gang.plan.Size
	}
	return place
}

func (l *Leader) detach(c *client) {
	c.gone = true
	delete(c.conn.clients, c.number)
	delete(l.clients, c.id)
	for _, w := range c.waits {
		w.answer(w.withdraw(), nil)
	}
	if c.peer != nil {
		c.peer.reply(0, proto.Detach{})
	}
	if c.bridge != nil {
		c.bridge.detached(c)
	}
	if g := c.gang; g != nil {
		g.attempt.noteCollective(c, proto.Waiting{})
		g.breakpoints.detached(c)
	}
	l.stepPools(pool.Detached{Client: c.id})
}

// serve handles a request. An error is its reply.
func (l *Leader) serve(c *client, f wire.Frame, since time.Time) error {
	g := c.gang
	if _, cancels := f.Message.(proto.Cancel); cancels {
		if w := c.waits[f.Call]; w != nil && w.inBarrier {
			g.cancelArrival(w)
		} else if w != nil {
			w.answer(w.withdraw(), nil)
		} else if g != nil {
			g.stepPool(pool.Request{From: c.id, Call: f.Call, Message: f.Message})
		}
		return nil
	}
	if c.Rank != job.Nobody {
		if err := g.checkRank(c.Process, f.Message); err != nil {
			return err
		}
	}
	if c.bridge != nil {
		return c.bridge.serve(c, f)
	}
	if role := proto.OwnerOf(f.Message); role != "" {
		return l.visitStore(c, f, role)
	}
	switch m := f.Message.(type) {
	case wire.TooLarge:
		return m
	case proto.Inspect:
		return l.serveInspect(c, f.Call, m)
	case proto.Stop:
		l.step(job.StopAsked{Now: m.Now})
		return nil
	case proto.Exec:
		return l.exec(c, f.Call, m.Node)
	case proto.Output:
		return l.mergeOutput(c, f, m)
	case proto.Bridge:
		return l.joinBridge(c, f.Call, m)
	case proto.Debug:
		return l.debug(c, f.Call, m)
	case proto.Locate:
		if c.Rank == job.Nobody { // it asks where the job is, and a pool may not have begun
			c.reply(f.Call, proto.Peers{Ports: l.Spec.Ports, Blocks: l.blocks(l.whole, l.addresses())})
			return nil
		}
	}
	if g == nil {
		return l.nameARole(f.Message)
	}
	return g.serve(c, f, since)
}

// checkRank refuses the requests of a process that is no member, and in a recovery those that could wait for another.
func (g *gang) checkRank(p job.Process, request any) error {
	a := g.attempt
	if !a.view.Has(p) {
		return fmt.Errorf("the job has no %s of attempt %d now", job.RankSet{p.Rank}.NamedIn(p.Role), p.Incarnation)
	}
	switch request.(type) {
	case proto.StoreRequest, proto.Locate, proto.Bridge:
		if a.interrupted != nil {
			return *a.interrupted
		}
	}
	return nil
}

// visitStore serves a request for the store of the role that it names.
func (l *Leader) visitStore(c *client, f wire.Frame, role string) error {
	owner, err := l.findGang(role)
	if err != nil {
		return err
	}
	return owner.serveStore(c, f, proto.UserSpace)
}

// serve handles the requests that concern one gang.
func (g *gang) serve(c *client, f wire.Frame, since time.Time) error {
	a := g.attempt
	switch m := f.Message.(type) {
	case proto.Enter, proto.Leave:
		return g.serveRecoverable(c, f.Call, m)
	case proto.Barrier:
		return g.arrive(c, f.Call, m.Space, since)
	case proto.StoreRequest:
		return g.serveStore(c, f, m.In())
	case proto.Locate:
		c.reply(f.Call, proto.Peers{Key: a.key, Ports: g.Spec.Ports, Blocks: a.blocks})
	case proto.Waiting:
		a.noteCollective(c, m)
		g.abortOrphanedWait(c)
	case proto.MPIRequest:
		return g.serveMPI(c, f)
	case proto.Heartbeat:
		a.watchdog.heartbeats, a.watchdog.moved = true, true
	case proto.Advanced:
		a.watchdog.advanced()
	case proto.Prompt, proto.Answer, proto.StopCommand:
		return g.breakpoints.serve(c, f)
	default:
		return g.servePool(c, f)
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
	l.inspectJob(proto.Probe{Depth: m.Depth, Collectives: true}, only, func(s status.Status) {
		c.inspections--
		c.reply(call, s)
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
