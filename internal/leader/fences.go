package leader

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// fences are barriers among some ranks of some MPI worlds.
type fences struct {
	open map[string]*fence // by tag and members
	last int               // the number of the latest that was passed
}

type fence struct {
	members map[*gang]job.RankSet // empty for all
	size    int
	arrived map[job.Process]*wait
}

func (g *gang) enterFence(c *client, call uint64, request proto.Fence) (err error) {
	all, key := &g.mpi.fences, fmt.Sprintf("%q %v", request.Tag, request.Members)
	f := all.open[key]
	if f == nil {
		if f, err = g.newFence(request.Members); err != nil {
			return err
		}
	}
	if !f.has(g, c.Rank) || f.arrived[c.Process] != nil {
		return errors.New("the rank is no member of this fence, or is in it already")
	}
	w := c.await(call, time.Now())
	all.open[key], f.arrived[c.Process] = f, w
	w.ended = func() {
		delete(f.arrived, c.Process)
		if len(f.arrived) == 0 {
			delete(all.open, key)
		}
	}
	w.withdraw = func() proto.Error {
		return proto.Error{Kind: proto.KindTimeout, Message: "not all ranks have reached the fence"}
	}
	if len(f.arrived) == f.size {
		all.last++
		f.answer(proto.Fenced{Number: all.last})
	}
	return nil
}

func (l *Leader) newFence(members []job.MPIRanks) (*fence, error) {
	f := &fence{members: map[*gang]job.RankSet{}, arrived: map[job.Process]*wait{}}
	for _, some := range members {
		g, err := l.gangOfWorld(some.World)
		if err != nil {
			return nil, err
		}
		f.members[g] = some.Ranks
		f.size += len(some.Ranks)
		if len(some.Ranks) == 0 {
			f.size += g.attempt.view.Size
		}
		if i := slices.IndexFunc(g.attempt.gone, func(e proto.Error) bool { return f.has(g, e.Rank) }); i >= 0 {
			return nil, g.attempt.gone[i]
		}
	}
	return f, nil
}

func (f *fence) has(g *gang, rank int) bool {
	ranks, has := f.members[g]
	return has && (len(ranks) == 0 || ranks.Has(rank))
}

func (f *fence) missing(g *gang) job.RankSet {
	view := g.attempt.view
	return job.RanksWhere(view.Size, func(rank int) bool { return f.has(g, rank) && f.arrived[view.Process(rank)] == nil })
}

func (f *fence) answer(message any) {
	for _, w := range slices.Collect(maps.Values(f.arrived)) {
		w.answer(message, nil)
	}
}

func (all *fences) fail(why proto.Error, choose func(*fence) bool) {
	for _, f := range all.open {
		if choose(f) {
			f.answer(why)
		}
	}
}
