// Package proxy stands between an agent's clients and the leader, so that the leader's work grows with agents and
// not with ranks. For the ranks in the agent's views it
//
//   - answers Hello, and passes on the news of ranks and tasks that have ended (gang.go);
//   - sends writes in batches, and a barrier as one message (batch.go);
//   - fetches what cannot change only once (cache.go).
//
// All else passes through as it is. The leader sees the requests of each client in the order in which they were made.
package proxy

import (
	"slices"
	"sync"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// Proxy is safe for concurrent use, and never blocks.
type Proxy struct {
	toLeader, toClient func(wire.Frame) // by the frame's Client

	mu    sync.Mutex
	gangs []*gang
}

// New returns a proxy that has no view yet. The two functions send a frame, and must not block or call the proxy.
func New(toLeader, toClient func(wire.Frame)) *Proxy {
	return &Proxy{toLeader: toLeader, toClient: toClient}
}

// gangOf returns one with no members for a role that has had no view.
func (p *Proxy) gangOf(role string) *gang {
	if i := slices.IndexFunc(p.gangs, func(g *gang) bool { return g.view.Role == role }); i >= 0 {
		return p.gangs[i]
	}
	return &gang{Proxy: p, ranks: map[uint32]int{}}
}

// SetView begins an attempt, of which survivors stay members. pool says that ranks may leave a task, and so a barrier, without ending.
func (p *Proxy) SetView(view job.LocalView, pool bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	g := p.gangOf(view.Role)
	if !slices.Contains(p.gangs, g) {
		p.gangs = append(p.gangs, g)
	}
	g.setView(view, pool)
}

// Forget drops a role that will have no other view.
func (p *Proxy) Forget(role string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.gangOf(role).flush()
	p.gangs = slices.DeleteFunc(p.gangs, func(g *gang) bool { return g.view.Role == role })
}

// FromClient takes a frame whose Client is set. The caller keeps its body.
func (p *Proxy) FromClient(f wire.Frame) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, g := range p.gangs {
		if rank, member := g.ranks[f.Client]; member {
			g.fromRank(f, rank)
			return
		}
	}
	if hello, greets := f.Message.(proto.Hello); greets {
		p.gangOf(hello.Gang()).greet(f, hello)
	} else {
		p.toLeader(f)
	}
}

// FromLeader takes a frame, and reports whether it was one for the proxy or for a client. The caller keeps its body.
func (p *Proxy) FromLeader(f wire.Frame) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if f.Client != 0 {
		p.deliver(f)
		return true
	}
	switch m := f.Message.(type) {
	case proto.Acks:
		for _, call := range m.Calls {
			p.deliver(wire.Frame{Message: proto.OK{}, Client: call.Client, Call: call.Number})
		}
	case proto.Left:
		g := p.gangOf(m.Role)
		g.left = append(g.left, m.Ranks...)
		g.tellWatchers(m, nil)
	case proto.Interrupt:
		p.gangOf(m.Role).tellWatchers(m, nil)
	case proto.AbortTask:
		p.gangOf(m.Role).tellWatchers(m.Over, m.Ranks)
	case proto.Flush:
		g := p.gangOf(m.Role)
		g.batch.rankLeft = true
		g.flush()
	default:
		return false
	}
	return true
}

// Flush sends the leader all that is held back. Call it before telling the leader how the ranks are doing.
func (p *Proxy) Flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, g := range p.gangs {
		g.flush()
	}
}

func callOf(f wire.Frame) proto.Call { return proto.Call{Client: f.Client, Number: f.Call} }

func (p *Proxy) reply(f wire.Frame, message any) {
	p.toClient(wire.Frame{Message: message, Client: f.Client, Call: f.Call})
}

func (p *Proxy) deliver(f wire.Frame) {
	// A rank that said Hello before there was a view is a member from the leader's answer on.
	if place, placed := f.Message.(proto.Place); placed {
		if g := p.gangOf(place.Role); g.view.Has(place.Rank, 0) {
			g.ranks[f.Client] = place.Rank
		}
	}
	p.toClient(f)
	if proto.IsReply(f.Message) {
		for _, g := range p.gangs { // the client may have gone, and be no gang's any longer
			g.answered(callOf(f))
			g.fetched(f)
		}
	}
}
