package leader

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// introductionTime is how long a peer that holds the secret may take to say who it is.
const introductionTime = 30 * time.Second

// conn is the leader's end of a link: to an agent, or to a user on another host.
type conn struct {
	link        wire.Link
	join        proto.Join
	addr        netip.Addr // where its connection came from
	via         netip.Addr // where that reached us
	clients     map[uint32]*client
	acks        []proto.Call              // that are yet to be sent
	watching    map[string]proto.Watching // by role
	saidGoodbye bool
}

// isUser reports whether no agent stands between the leader and this link's client.
func (c *conn) isUser() bool { return c.join.Version == 0 }

func (c *conn) send(f wire.Frame) {
	c.sendAcks()
	c.link.Send(f)
}

func (c *conn) tell(message any) { c.send(wire.Frame{Message: message}) }

func (c *conn) sendAcks() {
	if len(c.acks) > 0 {
		c.link.Send(wire.Frame{Message: proto.Acks{Calls: c.acks}})
		c.acks = nil
	}
}

func (l *Leader) sendAcks() {
	for _, agent := range l.acking {
		agent.sendAcks()
	}
	l.acking = l.acking[:0]
}

func (c *conn) sayGoodbye(v job.Verdict) {
	if !c.join.Report {
		v.Ranks = nil // else the traffic would grow with the square of the job's size
	}
	if !c.saidGoodbye {
		c.saidGoodbye = true
		c.tell(job.End{Verdict: v})
	}
}

func (l *Leader) accept() {
	wire.Accept(l.Listener, l.Secret, func(link *wire.Conn, role wire.Role) {
		if role == wire.AsUser {
			l.serveUser(link)
		} else {
			l.serveAgent(link)
		}
	})
}

// serveAgent runs an agent's link, from its Join to its end.
func (l *Leader) serveAgent(link wire.Link) {
	defer link.Close()
	timeout := time.AfterFunc(introductionTime, link.Close)
	first, err := link.Receive()
	timeout.Stop()
	first.Body.Release()
	if moved, is := first.Message.(proto.Moved); is {
		l.loop.Post(func() { l.giveWay(moved) })
	}
	join, isJoin := first.Message.(proto.Join)
	if err != nil || !isJoin {
		return
	}
	c := &conn{link: link, join: join, clients: map[uint32]*client{}, watching: map[string]proto.Watching{}}
	if remote, isRemote := link.(*wire.Conn); isRemote {
		via, addr := remote.Addrs()
		c.addr, c.via = addr.AddrPort().Addr().Unmap(), via.AddrPort().Addr().Unmap()
		remote.SendHeartbeats(l.Spec.NodeTimeout)
		remote.Watch(l.Spec.NodeTimeout)
	}
	admitted := false
	if !l.loop.Call(func() { admitted = l.admit(c) }) || !admitted {
		return
	}
	err = wire.ServeBatches(link, func(frames []wire.Frame) {
		l.loop.Post(func() {
			for _, f := range frames {
				l.receive(c, f)
			}
		})
	})
	l.loop.Post(func() { l.hungUp(c, err) })
}

// serveUser runs the link of a client that has no agent at hand.
func (l *Leader) serveUser(link *wire.Conn) {
	defer link.Close()
	link.LimitAsClient(proto.HangUp)
	link.SendHeartbeats(l.Spec.NodeTimeout)
	link.WatchHost(l.Spec.NodeTimeout) // else tasks would wait for a driver that is cut off to take their output
	c := &conn{link: link, clients: map[uint32]*client{}}
	wire.Serve(link, func(f wire.Frame) {
		f.Client = 1
		l.loop.Post(func() { l.receive(c, f) })
	})
	l.loop.Post(func() { l.remove(c) })
}

func (l *Leader) admit(c *conn) bool {
	node, forming := &c.join.Node, l.whole.Size == 0 && l.verdict == nil
	refuse := func(why string, retry bool) bool {
		c.tell(proto.Refused{Why: why, Retry: retry})
		return false
	}
	if c.join.Launch != l.Spec.Launch {
		return refuse("it leads another job", true)
	}
	// Once the job has begun, a number says nothing of an agent's ranks, so it gets any that is free.
	late := l.verdict == nil && l.Spec.TakesLateNodes() && (!forming || l.Succeeds != nil)
	unnumbered := node.Index == job.AnyNode || node.Index == job.AnyFollower || late && l.agents[node.Index] != nil
	if unnumbered {
		for node.Index = 1; l.agents[node.Index] != nil; {
			node.Index++
		}
	}
	if late && unnumbered && node.Index >= l.Spec.Nodes {
		return refuse("its job has all its nodes", true)
	}
	if problem := l.objection(c.join); problem != "" && (forming || late || !unnumbered) {
		refuse(problem, false)
		if forming && !late { // it could never be complete
			l.step(job.Fail(job.ExitUsage, problem))
		}
		return false
	}
	if !forming && !late {
		return refuse("its job has begun without this agent", true)
	}
	welcome := proto.Welcome{Job: l.Job, Host: l.Host, Node: node.Index, NodeTimeout: l.Spec.NodeTimeout, Term: 1}
	node.Survivor = l.Succeeds != nil && c.join.Follows.Agrees(l.Succeeds.Succession)
	if l.Succeeds != nil {
		welcome.Term = l.Succeeds.Term
	}
	l.agents[node.Index] = c
	welcome.OOMGroup = l.agents[0] != nil && l.agents[0].join.OOMGroup
	c.tell(welcome)
	if l.successors.Term > 0 {
		c.tell(l.successors)
	}
	if node.Index == 0 && l.Listener != nil {
		go l.accept()
	}
	l.step(job.Joined{Node: *node})
	return true
}

// objection says how an agent's idea of the job differs from the leader's.
func (l *Leader) objection(j proto.Join) string {
	noun, count := "node", "--nodes"
	if l.Spec.Gang().Kind == job.External {
		noun, count = "rank", "size"
	}
	differ := func(what string, theirs, ours any) string {
		return fmt.Sprintf("%s %d (%s) has %s %v, but %s 0 (%s) has %v", noun, j.Node.Index, j.Node.Host, what, theirs, noun, l.Host, ours)
	}
	switch {
	case j.Version != wire.Version:
		return differ("muster's protocol version", j.Version, wire.Version)
	case j.Mode != l.Spec.Mode:
		return differ("the command", j.Mode, l.Spec.Mode)
	case j.Nodes != l.Spec.Nodes:
		return differ(count, j.Nodes, l.Spec.Nodes)
	case j.Roles != l.Spec.Shape():
		return differ("--role", orUnset(j.Roles), orUnset(l.Spec.Shape()))
	case j.Ranks != l.Spec.Ranks():
		return differ("-n", orUnset(j.Ranks), orUnset(l.Spec.Ranks()))
	case j.Spares != l.Spec.Spares:
		return differ("--spares", j.Spares, l.Spec.Spares)
	case (j.PerNode == "") != (l.Spec.PerNode == ""):
		return differ("--per-node", orUnset(j.PerNode), orUnset(l.Spec.PerNode))
	case j.Node.Index < 0 || j.Node.Index >= l.Spec.Nodes:
		return fmt.Sprintf("%s claims to be %s %d of %d", j.Node.Host, noun, j.Node.Index, l.Spec.Nodes)
	case min(j.Node.PerNode, j.Node.Slots) < 0 || max(j.Node.PerNode, j.Node.Slots) > job.MaxRanks:
		return fmt.Sprintf("%s claims %d ranks and %d slots", j.Node.Host, j.Node.PerNode, j.Node.Slots)
	case l.agents[j.Node.Index] != nil:
		return fmt.Sprintf("%s %d is claimed twice: by %s and by %s", noun, j.Node.Index, l.agents[j.Node.Index].join.Node.Host, j.Node.Host)
	}
	return ""
}

func orUnset[T comparable](value T) any {
	if value == *new(T) {
		return "unset"
	}
	return value
}

func (l *Leader) hungUp(c *conn, err error) {
	index := c.join.Node.Index
	if l.agents[index] != c {
		return
	}
	l.remove(c)
	switch {
	case l.verdict != nil && (index == 0 || len(l.agents) == 0):
		l.dismissAgents()
	case index == 0: // our own agent could not go on; to the others, the leader is lost
		if l.Listener != nil {
			l.Listener.Close()
		}
		l.loop.Stop()
	default:
		l.step(job.Lost{Node: index, Why: l.whyLost(c, err), Silent: errors.Is(err, wire.ErrSilent)})
	}
}

// whyLost does not blame an agent that has given up a leader which was silent.
func (l *Leader) whyLost(c *conn, err error) string {
	if remote, isRemote := c.link.(*wire.Conn); isRemote && remote.RecentStall() > 0 && !errors.Is(err, wire.ErrSilent) {
		return fmt.Sprintf("it hung up after node 0 (%s), the leader, had stood still for %s", l.Host, job.Span(remote.RecentStall()))
	}
	return diagnose.WhyGone(wire.Why(err), errors.Is(err, wire.ErrSilent), c.join.OOMGroup)
}

func (l *Leader) remove(c *conn) {
	if l.agents[c.join.Node.Index] == c {
		delete(l.agents, c.join.Node.Index)
	}
	for _, client := range c.clients {
		l.detach(client)
	}
}

// speaksFor reports whether a message from an agent tells only of what is that agent's.
func (l *Leader) speaksFor(agent *conn, message any) bool {
	index := agent.join.Node.Index
	owns := func(p job.Process) bool {
		if l.Spec.Gang().Kind == job.External { // which may leave before there is a view
			return p.Rank == index
		}
		node, member := l.lifecycle.NodeOf(p)
		return member && node == index
	}
	switch m := message.(type) {
	case job.Exited:
		return owns(m.Exit.Process)
	case job.Raised:
		return owns(m.Process)
	case job.Cleared:
		return m.Node == index
	case job.Checked:
		return m.Node == index
	}
	return l.agents[index] == agent
}
