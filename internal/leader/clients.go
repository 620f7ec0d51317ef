package leader

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

const noAttempt = -1

// client is one connection of a rank, a driver or a command, as its agent passes it on.
type client struct {
	id      uint64
	seat    *seat
	number  uint32 // the agent's name for it
	rank    int    // negative if it is none
	attempt int
	gone    bool

	waits     map[uint64]*wait // by call
	waitBytes int              // what their keys take up
	surveys   int              // its inspections that are under way
	trusts    int              // the attempt whose workers it takes to be alive; noAttempt once a call has told it otherwise
	tasks     map[uint64]*task // by call
	staged    []wire.Frame
	owed      map[uint64]debt // what it has yet to acknowledge
	screen    *screen         // of a driver, once tasks have printed
	lastOwe   uint64
	peer      *client // to which all its frames go, after a Visit
	visit     uint64  // the call of that Visit
}

// wait is a request that could not be answered at once.
type wait struct {
	client *client
	call   uint64
	since  time.Time
	space  proto.Space
	bytes  int // its part of the client's waitBytes
	// ended, if set, is called when it is answered.
	ended func()
	// missing lists the keys that it still waits for; nil if it waits for something else.
	missing func() []string
	task    *task // in which it was made, if any
	// withdraw undoes the request, and says what it was still waiting for.
	withdraw func() proto.Error
}

func (c *client) send(f wire.Frame) {
	if f.Client = c.number; !c.gone {
		c.seat.link.Send(f)
	}
}

func (c *client) reply(call uint64, message any) { c.send(wire.Frame{Message: message, Call: call}) }

func (c *client) await(call uint64) *wait {
	if c.waits == nil {
		c.waits = map[uint64]*wait{}
	}
	c.waits[call] = &wait{client: c, call: call, since: time.Now()}
	return c.waits[call]
}

// answer replies, unless that has been done.
func (w *wait) answer(message any, body *wire.Blob) {
	if w.client.waits[w.call] == w {
		delete(w.client.waits, w.call)
		w.client.waitBytes -= w.bytes
		if w.ended != nil {
			w.ended()
		}
		w.client.send(wire.Frame{Message: message, Call: w.call, Body: body})
	}
}

func (l *Leader) fromClient(s *seat, f wire.Frame) {
	c := s.clients[f.Client]
	_, detaching := f.Message.(proto.Detach)
	switch {
	case c == nil && !detaching:
		l.attach(s, f)
	case c == nil:
	case detaching:
		l.detach(c)
	case c.peer != nil:
		c.peer.send(f)
	default:
		if err := l.serve(c, f); err != nil {
			failure, known := errors.AsType[proto.Error](err)
			if !known {
				failure = proto.Refuse(err)
			}
			c.reply(f.Call, failure)
		}
	}
}

func (l *Leader) attach(s *seat, f wire.Frame) {
	if len(s.clients) >= maxClients {
		s.link.Send(wire.Frame{Message: proto.Refuse(fmt.Errorf("this agent has %d clients already", maxClients)), Call: f.Call, Client: f.Client})
		return
	}
	l.lastClient++
	c := &client{id: l.lastClient, seat: s, number: f.Client, rank: job.Nobody, trusts: noAttempt}
	switch m := f.Message.(type) {
	case proto.Hello:
		if m.Version != wire.Version {
			c.reply(f.Call, proto.Refuse(fmt.Errorf("this program speaks version %d of muster's protocol, and the job "+
				"version %d: use one release of muster for both", m.Version, wire.Version)))
			return
		}
		c.rank, c.attempt = m.Rank, m.Attempt
		l.timeline.heardFrom(c.rank)
		if c.rank >= 0 && l.plan.Size == 0 {
			w := c.await(f.Call)
			w.withdraw = func() proto.Error {
				return proto.Error{Kind: proto.KindTimeout, Message: l.machine.Awaited(), Ranks: l.machine.Absent()}
			}
			l.unplaced = append(l.unplaced, func() { w.answer(l.place(c), nil) })
		} else {
			c.reply(f.Call, l.place(c))
		}
	case proto.Guest:
		if c.peer = l.clients[m.Ticket]; c.peer == nil || c.peer.visit == 0 || c.peer.peer != nil {
			c.reply(0, proto.Detach{})
			return
		}
		c.peer.peer = c
		c.peer.reply(c.peer.visit, proto.OK{})
	default:
		c.reply(f.Call, proto.Refuse(errors.New("the first request must be Hello")))
		return
	}
	s.clients[c.number], l.clients[c.id] = c, c
	l.sayLastWord(c)
}

// sayLastWord tells the verdict, once there is one, to a client that has no agent to do so.
func (l *Leader) sayLastWord(c *client) {
	if l.verdict != nil && c.seat.isUser() {
		c.reply(0, proto.Ended(*l.verdict))
	}
}

func (l *Leader) place(c *client) proto.Place {
	command := l.Spec.Program.Args
	if l.Spec.Mode == job.Drive {
		command = l.Spec.Driver.Args
	}
	return proto.Place{
		Job: l.Job, Name: l.Spec.Name, Mode: l.Spec.Mode, Host: l.Host, Age: time.Since(l.started), Command: command,
		Nodes: l.Spec.Nodes, Size: l.plan.Size, Rank: c.rank,
	}
}

func (l *Leader) detach(c *client) {
	c.gone = true
	delete(c.seat.clients, c.number)
	delete(l.clients, c.id)
	l.waiting(c, proto.Waiting{})
	for _, w := range c.waits {
		w.answer(w.withdraw(), nil)
	}
	if watchers := l.attempt.watchers[c.rank]; watchers != nil {
		l.attempt.watchers[c.rank] = slices.DeleteFunc(watchers, func(w *client) bool { return w == c })
	}
	if c.peer != nil {
		c.peer.reply(0, proto.Detach{})
	}
	l.pool.driverLeft(c)
}

// serve handles a request. An error is its reply.
func (l *Leader) serve(c *client, f wire.Frame) error {
	_, cancels := f.Message.(proto.Cancel)
	if !cancels && c.rank >= 0 && (c.attempt != l.attempt.number || c.rank >= l.plan.Size) {
		return fmt.Errorf("the job has no rank %d of attempt %d now", c.rank, c.attempt)
	}
	if err := c.checkLimits(f); err != nil {
		return err
	}
	switch m := f.Message.(type) {
	case wire.TooLarge:
		return m
	case proto.Cancel:
		if w := c.waits[f.Call]; w != nil {
			w.answer(w.withdraw(), nil)
		} else if t := c.tasks[f.Call]; t != nil {
			l.pool.timeOut(t, "was interrupted")
		}
	case proto.StoreRequest:
		return l.serveStore(c, f, m.In())
	case proto.Locate:
		peers := proto.Peers{Ports: l.Spec.Ports, Blocks: l.attempt.blocks}
		if c.rank >= 0 {
			peers.Key = l.attempt.key
		}
		c.reply(f.Call, peers)
	case proto.Watch:
		if !slices.Contains(l.attempt.watchers[c.rank], c) {
			l.attempt.watchers[c.rank] = append(l.attempt.watchers[c.rank], c)
		}
		if l.attempt.told > 0 {
			c.reply(0, proto.Left{Ranks: l.attempt.gone[:l.attempt.told]})
		}
		c.reply(f.Call, proto.OK{})
	case proto.Waiting:
		l.waiting(c, m)
	case proto.Heartbeat:
		l.attempt.watchdog.beats, l.attempt.watchdog.moved = true, true
	case proto.Advanced:
		l.attempt.watchdog.moved = l.attempt.watchdog.moved || !l.attempt.watchdog.beats
	case proto.Inspect:
		only := c.seat
		if !m.Own {
			only = nil
		}
		c.surveys++
		l.inspect(m.Depth, only, func(s sight) { c.surveys--; c.reply(f.Call, s.Status) })
	case proto.Stop:
		l.step(job.StopAsked{Now: m.Now})
	case proto.Visit:
		host := l.seats[m.Node]
		if host == nil || l.Spec.Mode == job.Join {
			return fmt.Errorf("node %d of the job cannot start processes", m.Node)
		}
		c.visit = f.Call
		host.send(proto.Host{Ticket: c.id})
	default:
		return l.pool.request(c, f)
	}
	return nil
}
