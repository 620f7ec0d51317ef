package collective

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/muster/muster/internal/collective/reduce"
)

func TestRanksThatDisagreeOnMembersAreTold(t *testing.T) {
	for _, lists := range [][][]int{{{0, 1}, {1, 0}}, {{0, 1}, {0, 1, 2}, {0, 1, 2}}} {
		for _, n := range []network{sharedMemory, plainTCP} {
			w := newWorld(t, len(lists), n)
			w.must(func(rank int, world *Group) error {
				g, _ := world.endpoint.Group("tp", lists[rank])
				return expect(g.Barrier(w.ctx), Mismatch, []int{0, 1}, `"tp"`, "another list")
			})
		}
	}
}

func TestARankIsToldOfOtherMembersByAPeerThatFailedBeforeSending(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w, lists := planWorld(t, 4, n), [][]int{{0, 1}, {0, 1, 2, 3}, {1, 2}}
		meet := func(rank int, world *Group) error {
			g, _ := world.endpoint.Group("tp", lists[rank])
			return g.Barrier(w.ctx)
		}
		w.open(0)
		w.open(1) // which sends nothing while it looks for rank 3
		w.must(func(rank int, g *Group) error { return expect(meet(rank, g), Mismatch, []int{0, 1}, "another list") })
		if err := expect(meet(2, w.open(2).World()), Mismatch, []int{1, 2}, "another list"); err != nil {
			t.Error(err)
		}
	})
}

func TestAFailedGroupsNameCanBeUsedAgain(t *testing.T) {
	w := newWorld(t, 3, sharedMemory)
	w.must(w.barrier)
	ctx, cancel := context.WithTimeout(w.ctx, 50*time.Millisecond)
	defer cancel()
	if old, _ := w.endpoints[0].Group("tp", []int{0, 1, 2}); old.Barrier(ctx) == nil {
		t.Fatal("a barrier passed with one rank")
	}
	w.endpoints[2] = nil
	w.must(func(rank int, world *Group) error {
		if rank == 0 {
			time.Sleep(50 * time.Millisecond) // so that rank 1 sleeps, and looks for reasons to give up
		}
		g, _ := world.endpoint.Group("tp", []int{0, 1})
		return g.Barrier(w.ctx)
	})
}

func TestEveryRankIsToldWhenOneHasAnotherList(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		r := rand.New(rand.NewPCG(1, 2))
		for range 25 {
			size := 3 + r.IntN(4)
			usual, other, odd := r.Perm(size), r.Perm(size), r.IntN(size)
			if omitted := r.IntN(size); omitted != odd && r.IntN(2) == 0 {
				other = slices.DeleteFunc(slices.Clone(usual), func(rank int) bool { return rank == omitted })
			}
			if slices.Equal(usual, other) {
				continue
			}
			w, gathers := newWorld(t, size, n), r.IntN(2) == 0
			if r.IntN(2) == 0 {
				w.must(w.barrier) // so that some links exist
			}
			arrival, apart := r.Perm(size), time.Duration(r.IntN(3))*time.Millisecond
			err := errors.Join(w.each(func(rank int, world *Group) error {
				list := usual
				if rank == odd {
					list = other
				}
				g, _ := world.endpoint.Group("tp", list)
				time.Sleep(time.Duration(arrival[rank]) * apart)
				if gathers {
					return expect(g.AllGather(w.ctx, make([]byte, len(list)), []byte{1}, reduce.Uint8), Mismatch, nil, "another list")
				}
				return expect(g.Barrier(w.ctx), Mismatch, nil, "another list")
			})...)
			if err != nil {
				t.Fatalf("rank %d has %v and the rest %v: %v", odd, other, usual, err)
			}
			for _, e := range w.endpoints {
				e.Close()
			}
		}
	})
}

func TestARankThatIsAheadMayUseANameAgain(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w := planWorld(t, 3, n)
		waits := onWait(w)
		w.must(func(rank int, world *Group) error {
			// Rank 2 begins a collective, and sends rank 0 its last frame only once that has waited for long.
			old, _ := world.endpoint.Group("tp", []int{0, 1, 2})
			var c call
			err := c.run(w.ctx, old, &arguments{verb: barrier, t: reduce.Uint8}, nil, func() *Error {
				if err := c.barrier(old.layout.all); err != nil || rank == 1 {
					return err
				}
				if rank == 0 {
					return c.receiveInto(old.links[2:], nil)
				}
				select {
				case <-waits[0]:
				case <-w.ctx.Done():
				}
				return c.send(old.links[0], nil)
			})
			if err != nil || rank == 2 {
				return err
			}
			c = call{}
			runtime.GC() // frees the old group, which must not pass for another list
			g, _ := world.endpoint.Group("tp", []int{0, 1})
			return g.Barrier(w.ctx)
		})
	})
}
