package proxy

import (
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// advancedInterval is well below the time between two looks of the hang timeout.
const advancedInterval = 100 * time.Millisecond

// gang is what the proxy keeps for the ranks of one role.
type gang struct {
	*Proxy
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

func (g *gang) setView(view job.LocalView, pool bool) {
	g.flush()
	g.stopSharing(func(wire.Frame) bool { return true })
	maps.DeleteFunc(g.ranks, func(_ uint32, rank int) bool { return !view.Has(rank, g.view.Process(rank).Incarnation) })
	g.watchers = slices.DeleteFunc(g.watchers, func(client uint32) bool { _, stays := g.ranks[client]; return !stays })
	g.view, g.left, g.watching = view, nil, len(g.watchers) > 0
	if g.watching {
		g.toLeader(wire.Frame{Message: proto.Watch{Role: view.Role}})
	}
	g.batch = newBatch(pool)
	g.cache, g.fetches = map[cacheKey]*entry{}, map[proto.Call]*entry{}
}

func (g *gang) fromRank(f wire.Frame, rank int) {
	if proto.OwnerOf(f.Message) != "" { // another role's store
		g.forward(f)
		return
	}
	switch m := f.Message.(type) {
	case proto.Watch:
		g.watch(f)
	case proto.Set:
		g.write(f, m)
	case proto.Barrier:
		g.arrive(f, m, rank)
	case proto.Get, proto.Locate:
		g.read(f)
	case proto.Cancel:
		g.stopSharing(func(waiting wire.Frame) bool { return callOf(waiting) == callOf(f) })
		g.forward(f)
	case proto.Detach:
		g.detach(f)
	case proto.Enter, proto.Leave: // the leader must know by then of a rank that has called MPI_Init
		g.flush()
		g.toLeader(f)
	case proto.Advanced: // the leader asks only whether any rank has
		if time.Since(g.advanced) >= advancedInterval {
			g.advanced = time.Now()
			g.forward(f)
		}
	default:
		g.forward(f)
	}
}

func (g *gang) greet(f wire.Frame, hello proto.Hello) {
	if hello.Version != wire.Version || !g.view.Has(hello.Rank, hello.Attempt) {
		g.toLeader(f)
		return
	}
	g.ranks[f.Client] = hello.Rank
	g.hold(proto.Batched{Call: proto.Call{Client: f.Client}, Hello: &hello})
	g.reply(f, proto.Place{Job: g.view.Job, Role: g.view.Role, Size: g.view.Size, Rank: hello.Rank})
}

func (g *gang) watch(f wire.Frame) {
	if !slices.Contains(g.watchers, f.Client) {
		g.watchers = append(g.watchers, f.Client)
	}
	if !g.watching {
		g.watching = true
		g.toLeader(wire.Frame{Message: proto.Watch{Role: g.view.Role}})
	}
	if g.left != nil {
		g.toClient(wire.Frame{Message: proto.Left{Ranks: slices.Clip(g.left)}, Client: f.Client})
	}
	g.reply(f, proto.OK{})
}

// tellWatchers reaches those of some ranks, or with nil of all.
func (g *gang) tellWatchers(message any, ranks job.RankSet) {
	for _, client := range g.watchers {
		if ranks == nil || ranks.Has(g.ranks[client]) {
			g.toClient(wire.Frame{Message: message, Client: client})
		}
	}
}

func (g *gang) detach(f wire.Frame) {
	g.watchers = slices.DeleteFunc(g.watchers, func(client uint32) bool { return client == f.Client })
	g.dropReads(f.Client)
	waiting := g.dropCalls(f.Client)
	g.hold(proto.Batched{Call: callOf(f), Detach: &proto.Detach{}})
	if waiting { // the leader must not count it as arrived
		g.flush()
	}
	delete(g.ranks, f.Client)
}
