package leader

import (
	"net/netip"
	"reflect"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// Predecessor is what an agent knows of the leader that it takes over from.
type Predecessor struct {
	job.Succession
	Cause  job.Verdict
	Exited bool // it closed its connection, and did not just fall silent
}

// publishSuccession tells the agents how to go on without this leader, whenever that changes.
func (l *Leader) publishSuccession() {
	if !l.Spec.FailsOver() {
		return
	}
	next := proto.Successors{Succession: l.lifecycle.Succession()}
	for index := 1; index < l.Spec.Nodes && len(next.Candidates) < job.MaxCandidates && next.Term > 0; index++ {
		if agent := l.agents[index]; agent != nil && agent.join.Port != 0 {
			next.Candidates = append(next.Candidates, proto.Candidate{Node: index, Addrs: agent.listensAt()})
		}
	}
	if !reflect.DeepEqual(next, l.successors) {
		l.successors = next
		l.broadcast(next)
	}
}

// giveWay sends our agents to a job that is running, which they were started to rejoin, unless ours has begun.
func (l *Leader) giveWay(to proto.Moved) {
	if !l.Spec.FailsOver() || l.Succeeds != nil || l.whole.Size > 0 || l.verdict != nil || to.Launch != l.Spec.Launch || len(to.Addrs) == 0 {
		return
	}
	l.broadcast(proto.Successors{
		Succession: job.Succession{Term: 1}, Candidates: []proto.Candidate{{Node: job.NoNode, Addrs: to.Addrs}}, Moved: true,
	})
	l.Listener.Close()
	l.loop.Stop()
}

// listensAt lists where the other agents may reach an agent. A loopback address comes last, as it may be theirs too.
func (c *conn) listensAt() (addrs []string) {
	all := []netip.Addr{c.addr}
	if c.addr.IsLoopback() {
		all = append(c.join.Addrs, c.addr)
	}
	for _, addr := range all {
		if !addr.IsLoopback() || addr == c.addr {
			addrs = append(addrs, netip.AddrPortFrom(addr, uint16(c.join.Port)).String())
		}
	}
	return addrs
}
