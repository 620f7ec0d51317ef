// Package proxy stands between an agent's clients and the leader, so that the leader's work grows with agents and
// not with ranks. For the ranks in the agent's view it
//
//   - answers Hello, and passes on the news of ranks and tasks that have ended (this file);
//   - sends writes in batches, and a barrier as one message (batch.go);
//   - fetches what cannot change only once (cache.go).
//
// All else passes through as it is. The leader sees the requests of each client in the order in which they were made.
package proxy

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// advancedInterval is well below the time between two looks of the hang timeout.
const advancedInterval = 100 * time.Millisecond

// Proxy is safe for concurrent use, and never blocks.
type Proxy struct {
	toLeader, toClient func(wire.Frame) // by the frame's Client

	mu       sync.Mutex
	view     job.LocalView
	ranks    map[uint32]int // of the clients that are members of the view
	watchers []uint32
	watching bool          // the leader knows that there are some
	left     []proto.Error // all that it has told them
	advanced time.Time     // when an Advanced was last passed on
	batch    batch
	cache    map[cacheKey]*entry
	fetches  map[proto.Call]*entry // by the request that is with the leader
}

// New returns a proxy that has no view yet. The two functions send a frame, and must not block or call the proxy.
func New(toLeader, toClient func(wire.Frame)) *Proxy {
	return &Proxy{toLeader: toLeader, toClient: toClient, ranks: map[uint32]int{}}
}

// SetView begins an attempt, of which survivors stay members. pool says that ranks may leave a task, and so a barrier, without ending.
func (p *Proxy) SetView(view job.LocalView, pool bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flush()
	p.stopSharing(func(wire.Frame) bool { return true })
	maps.DeleteFunc(p.ranks, func(_ uint32, rank int) bool { return !view.Has(rank, p.view.Process(rank).Incarnation) })
	p.watchers = slices.DeleteFunc(p.watchers, func(client uint32) bool { _, stays := p.ranks[client]; return !stays })
	p.view, p.left, p.watching = view, nil, len(p.watchers) > 0
	if p.watching {
		p.toLeader(wire.Frame{Message: proto.Watch{}})
	}
	p.batch = newBatch(pool)
	p.cache, p.fetches = map[cacheKey]*entry{}, map[proto.Call]*entry{}
}

// FromClient takes a frame whose Client is set. The caller keeps its body.
func (p *Proxy) FromClient(f wire.Frame) {
	p.mu.Lock()
	defer p.mu.Unlock()
	rank, member := p.ranks[f.Client]
	if hello, greets := f.Message.(proto.Hello); greets && !member {
		p.greet(f, hello)
		return
	}
	if !member {
		p.toLeader(f)
		return
	}
	switch m := f.Message.(type) {
	case proto.Watch:
		p.watch(f)
	case proto.Set:
		p.write(f, m)
	case proto.Barrier:
		p.arrive(f, m, rank)
	case proto.Get, proto.Locate:
		p.read(f)
	case proto.Cancel:
		p.stopSharing(func(waiting wire.Frame) bool { return callOf(waiting) == callOf(f) })
		p.forward(f)
	case proto.Detach:
		p.detach(f)
	case proto.Enter, proto.Leave: // the leader must know by then of a rank that has called MPI_Init
		p.flush()
		p.toLeader(f)
	case proto.Advanced: // the leader asks only whether any rank has
		if time.Since(p.advanced) >= advancedInterval {
			p.advanced = time.Now()
			p.forward(f)
		}
	default:
		p.forward(f)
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
		p.left = append(p.left, m.Ranks...)
		for _, client := range p.watchers {
			p.toClient(wire.Frame{Message: m, Client: client})
		}
	case proto.Interrupt:
		for _, client := range p.watchers {
			p.toClient(wire.Frame{Message: m, Client: client})
		}
	case proto.AbortTask:
		for _, client := range p.watchers {
			if m.Ranks.Has(p.ranks[client]) {
				p.toClient(wire.Frame{Message: m.Over, Client: client})
			}
		}
	case proto.Flush:
		p.batch.holdTime = 0
		p.flush()
	default:
		return false
	}
	return true
}

// Flush sends the leader all that is held back. Call it before telling the leader how the ranks are doing.
func (p *Proxy) Flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flush()
}

func callOf(f wire.Frame) proto.Call { return proto.Call{Client: f.Client, Number: f.Call} }

func (p *Proxy) reply(f wire.Frame, message any) {
	p.toClient(wire.Frame{Message: message, Client: f.Client, Call: f.Call})
}

func (p *Proxy) deliver(f wire.Frame) {
	// A rank that said Hello before there was a view is a member from the leader's answer on.
	if place, placed := f.Message.(proto.Place); placed && p.view.Has(place.Rank, 0) {
		p.ranks[f.Client] = place.Rank
	}
	p.toClient(f)
	if proto.IsReply(f.Message) {
		p.answered(callOf(f))
		p.fetched(f)
	}
}

func (p *Proxy) greet(f wire.Frame, hello proto.Hello) {
	if hello.Version != wire.Version || !p.view.Has(hello.Rank, hello.Attempt) {
		p.toLeader(f)
		return
	}
	p.ranks[f.Client] = hello.Rank
	p.hold(proto.Batched{Call: proto.Call{Client: f.Client}, Hello: &hello})
	p.reply(f, proto.Place{Job: p.view.Job, Size: p.view.Size, Rank: hello.Rank})
}

func (p *Proxy) watch(f wire.Frame) {
	if !slices.Contains(p.watchers, f.Client) {
		p.watchers = append(p.watchers, f.Client)
	}
	if !p.watching {
		p.watching = true
		p.toLeader(wire.Frame{Message: proto.Watch{}})
	}
	if p.left != nil {
		p.toClient(wire.Frame{Message: proto.Left{Ranks: slices.Clip(p.left)}, Client: f.Client})
	}
	p.reply(f, proto.OK{})
}

func (p *Proxy) detach(f wire.Frame) {
	p.watchers = slices.DeleteFunc(p.watchers, func(client uint32) bool { return client == f.Client })
	p.dropReads(f.Client)
	waiting := p.dropCalls(f.Client)
	p.hold(proto.Batched{Call: callOf(f), Detach: &proto.Detach{}})
	if waiting { // the leader must not count it as arrived
		p.flush()
	}
	delete(p.ranks, f.Client)
}
