package leader

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// introductionTime is how long a peer that holds the secret may take to say who it is.
const introductionTime = 30 * time.Second

// seat is the leader's end of a link: to an agent, or to a user on another machine.
type seat struct {
	link     wire.Link
	join     proto.Join
	addr     netip.Addr // where its connection came from
	via      netip.Addr // where that reached us
	clients  map[uint32]*client
	departed bool
}

// isUser reports whether no agent stands between the leader and this seat's client.
func (s *seat) isUser() bool { return s.join.Version == 0 }

func (s *seat) send(message any) { s.link.Send(wire.Frame{Message: message}) }

func (s *seat) farewell(v job.Verdict) {
	if !s.join.Report {
		v.Ranks = nil // else the traffic would grow with the square of the job's size
	}
	if !s.departed {
		s.departed = true
		s.send(job.End{Verdict: v})
	}
}

func (l *Leader) accept() {
	wire.Accept(l.Listener, l.Secret, func(conn *wire.Conn, role wire.Role) {
		if role == wire.AsUser {
			l.serveUser(conn)
		} else {
			l.serveAgent(conn)
		}
	})
}

// serveAgent runs an agent's link, from its Join to its end.
func (l *Leader) serveAgent(link wire.Link) {
	defer link.Close()
	impatience := time.AfterFunc(introductionTime, link.Close)
	first, err := link.Receive()
	impatience.Stop()
	first.Body.Release()
	join, isJoin := first.Message.(proto.Join)
	if err != nil || !isJoin {
		return
	}
	s := &seat{link: link, join: join, clients: map[uint32]*client{}}
	if conn, remote := link.(*wire.Conn); remote {
		via, addr := conn.Addrs()
		s.addr, s.via = addr.AddrPort().Addr().Unmap(), via.AddrPort().Addr().Unmap()
		conn.SendHeartbeats(l.Spec.NodeTimeout)
		conn.Watch(l.Spec.NodeTimeout)
	}
	admitted := false
	if !l.loop.Call(func() { admitted = l.admit(s) }) || !admitted {
		return
	}
	err = wire.Serve(link, func(f wire.Frame) { l.loop.Post(func() { l.fromAgent(s, f) }) })
	l.loop.Post(func() { l.hungUp(s, err) })
}

// serveUser runs the link of a client that has no agent at hand.
func (l *Leader) serveUser(link *wire.Conn) {
	defer link.Close()
	link.LimitAsClient(proto.HangUp)
	link.SendHeartbeats(l.Spec.NodeTimeout)
	link.WatchHost(l.Spec.NodeTimeout) // else tasks would wait for a driver that is cut off to take their output
	s := &seat{link: link, clients: map[uint32]*client{}}
	wire.Serve(link, func(f wire.Frame) {
		f.Client = 1
		l.loop.Post(func() { l.fromAgent(s, f) })
	})
	l.loop.Post(func() { l.vacate(s) })
}

func (l *Leader) admit(s *seat) bool {
	node, forming := &s.join.Node, l.plan.Size == 0 && l.verdict == nil
	if s.join.Launch != l.Launch {
		s.send(proto.Refused{Why: "it leads another job", Retry: true})
		return false
	}
	unnumbered := node.Index == job.AnyNode || node.Index == job.AnyFollower
	if unnumbered {
		for node.Index = 1; l.seats[node.Index] != nil; {
			node.Index++
		}
	}
	if problem := l.objection(s.join); problem != "" && (forming || !unnumbered) {
		s.send(proto.Refused{Why: problem})
		if forming { // it could never be complete
			l.step(job.Fail(job.ExitUsage, problem))
		}
		return false
	}
	if !forming {
		s.send(proto.Refused{Why: "its job has begun without this agent", Retry: true})
		return false
	}
	l.seats[node.Index] = s
	s.send(proto.Welcome{Job: l.Job, Host: l.Host, Node: node.Index, NodeTimeout: l.Spec.NodeTimeout})
	if node.Index == 0 && l.Listener != nil {
		go l.accept()
	}
	l.step(job.Joined{Node: *node})
	return true
}

// objection says how an agent's idea of the job differs from the leader's.
func (l *Leader) objection(j proto.Join) string {
	noun := "node"
	if l.Spec.Mode == job.Join {
		noun = "rank"
	}
	differ := func(what string, theirs, ours any) string {
		return fmt.Sprintf("%s %d (%s) has %s %v, but %s 0 (%s) has %v", noun, j.Node.Index, j.Node.Host, what, theirs, noun, l.Host, ours)
	}
	switch {
	case j.Version != wire.Version:
		return differ("muster's protocol version", j.Version, wire.Version)
	case j.Mode != l.Spec.Mode:
		return differ("the command", j.Mode, l.Spec.Mode)
	case j.Nodes != l.Spec.Nodes && j.Mode == job.Join:
		return differ("size", j.Nodes, l.Spec.Nodes)
	case j.Nodes != l.Spec.Nodes:
		return differ("--nodes", j.Nodes, l.Spec.Nodes)
	case j.Ranks != l.Spec.Ranks:
		return differ("-n", orUnset(j.Ranks), orUnset(l.Spec.Ranks))
	case (j.PerNode == "") != (l.Spec.PerNode == ""):
		return differ("--per-node", orUnset(j.PerNode), orUnset(l.Spec.PerNode))
	case j.Node.Index < 0 || j.Node.Index >= l.Spec.Nodes:
		return fmt.Sprintf("%s claims to be %s %d of %d", j.Node.Host, noun, j.Node.Index, l.Spec.Nodes)
	case min(j.Node.PerNode, j.Node.Slots) < 0 || max(j.Node.PerNode, j.Node.Slots) > job.MaxRanks:
		return fmt.Sprintf("%s claims %d ranks and %d slots", j.Node.Host, j.Node.PerNode, j.Node.Slots)
	case l.seats[j.Node.Index] != nil:
		return fmt.Sprintf("%s %d is claimed twice: by %s and by %s", noun, j.Node.Index, l.seats[j.Node.Index].join.Node.Host, j.Node.Host)
	}
	return ""
}

func orUnset[T comparable](value T) any {
	if value == *new(T) {
		return "unset"
	}
	return value
}

func (l *Leader) hungUp(s *seat, err error) {
	index := s.join.Node.Index
	if l.seats[index] != s {
		return
	}
	l.vacate(s)
	switch {
	case l.verdict != nil && (index == 0 || len(l.seats) == 0):
		l.dismissAgents()
	case index == 0: // our own agent could not go on; to the others, the leader is lost
		if l.Listener != nil {
			l.Listener.Close()
		}
		l.loop.Stop()
	default:
		l.step(job.Lost{Node: index, Why: l.whyLost(s, err)})
	}
}

// whyLost does not lay it at an agent's door that it has given up a leader which was silent.
func (l *Leader) whyLost(s *seat, err error) string {
	if conn, remote := s.link.(*wire.Conn); remote && conn.RecentStall() > 0 && !errors.Is(err, wire.ErrSilent) {
		return fmt.Sprintf("it hung up after node 0 (%s), the leader, had stood still for %s", l.Host, job.Span(conn.RecentStall()))
	}
	return wire.Why(err)
}

func (l *Leader) vacate(s *seat) {
	if l.seats[s.join.Node.Index] == s {
		delete(l.seats, s.join.Node.Index)
	}
	for _, c := range s.clients {
		l.detach(c)
	}
}

// addresses is how the machines of a job reach each other: by the addresses that connections really came from and
// went to, never by a name that perhaps only its owner can resolve.
type addresses struct {
	leader netip.Addr
	gang   map[netip.Addr]bool
	extra  []netip.Prefix
}

func (l *Leader) addresses() addresses {
	a := addresses{gang: map[netip.Addr]bool{}, extra: l.Spec.Allow}
	for _, share := range slices.Backward(l.plan.Shares) {
		s := l.seats[share.Node.Index]
		if s == nil {
			continue
		}
		for _, addr := range append([]netip.Addr{s.addr}, s.join.Addrs...) {
			a.gang[addr.WithZone("")] = true
		}
		if s.join.Node.Machine != l.seats[0].join.Node.Machine && !s.via.IsLoopback() {
			a.leader = s.via
		}
	}
	a.leader = cmp.Or(a.leader, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	return a
}

func (a addresses) of(s *seat) netip.Addr {
	if a.leader.IsLoopback() || !s.addr.IsValid() || s.addr.IsLoopback() {
		return a.leader
	}
	return s.addr
}

func (a addresses) allowed(addr netip.Addr) bool {
	return a.gang[addr] || slices.ContainsFunc(a.extra, func(p netip.Prefix) bool { return p.Contains(addr) })
}
