package collective

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"weak"

	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/collective/reduce"
	"github.com/muster/muster/internal/wire/proto"
)

func TestWarmCallsDoNotAllocate(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		const size, rounds, f32 = 3, 100, reduce.Float32
		w := newWorld(t, size, n)
		var before, after runtime.MemStats
		count := func(g *Group, stats *runtime.MemStats) error {
			err := g.Barrier(w.ctx)
			if g.me == 0 {
				runtime.ReadMemStats(stats)
			}
			return err
		}
		run := func(rank int, g *Group) error {
			one, all, more := make([]byte, 12_000), make([]byte, size*12_000), make([]byte, size*12_000)
			err := count(g, &before)
			for i := 0; i < rounds && err == nil; i++ {
				err = errors.Join(
					g.Barrier(w.ctx), g.AllReduce(w.ctx, one, f32, reduce.Sum), g.AllReduce(w.ctx, all, f32, reduce.Average),
					g.Reduce(w.ctx, one, f32, reduce.Max, 1), g.Broadcast(w.ctx, one, f32, 2),
					g.AllGather(w.ctx, all, one, f32), g.Gather(w.ctx, all, one, f32, 0), g.Scatter(w.ctx, one, all, f32, 0),
					g.ReduceScatter(w.ctx, one, all, f32, reduce.Sum), g.AllToAll(w.ctx, more, all, f32, nil, nil),
					g.Send(w.ctx, one, f32, (rank+1)%size, int64(i)), g.Recv(w.ctx, one, f32, (rank+size-1)%size, int64(i)),
				)
			}
			return errors.Join(err, count(g, &after))
		}
		// One allocation in one operation on one rank would make rounds of them. The first try is cold, and a busy
		// host adds some for its long waits, but not every time.
		for range 10 {
			w.ctx = testContext(t)
			w.must(run)
			if after.Mallocs-before.Mallocs < rounds {
				return
			}
		}
		t.Fatalf("%d allocations in %d rounds", after.Mallocs-before.Mallocs, rounds)
	})
}

// Whether a call sleeps is up to the scheduler, so this takes a waiter through its steps by hand.
func TestWakingAWaiterDoesNotAllocate(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, 2, n)
		w.must(w.barrier)
		sender, receiver, data := w.endpoints[0].World(), w.endpoints[1].World(), make([]byte, 8)
		allocations := testing.AllocsPerRun(100, func() {
			s, err := receiver.endpoint.newWaiter(receiver.others)
			if err != nil {
				t.Fatal(err)
			}
			defer s.release()
			s.prepare(nil)
			err = sender.Send(w.ctx, data, reduce.Uint8, 1, 0)
			receiver.endpoint.wake(nil)
			s.poll(longPoll)
			if err := errors.Join(err, receiver.Recv(w.ctx, data, reduce.Uint8, 0, 0)); err != nil {
				t.Fatal(err)
			}
		})
		if allocations > 0 {
			t.Errorf("%v allocations each time", allocations)
		}
	})
}

type countingConn struct {
	frame.Conn
	bytes *atomic.Int64
}

func (c countingConn) Write(h *frame.Header, payload []byte) bool {
	taken := c.Conn.Write(h, payload)
	if taken && h.Kind == frame.Collective {
		c.bytes.Add(int64(len(payload)))
	}
	return taken
}

func TestDataCrossesTheNetworkOncePerMachine(t *testing.T) {
	const size, block, u8 = 5, 100_000, reduce.Uint8 // three ranks on one host and two on another
	w := newWorld(t, size, mixed)
	w.must(w.barrier)
	var crossed atomic.Int64
	for _, e := range w.endpoints {
		for _, l := range e.World().others {
			l.writing.Lock()
			l.reading.Lock()
			if l.conn != nil && !l.shared {
				l.conn = countingConn{l.conn, &crossed}
			}
			l.reading.Unlock()
			l.writing.Unlock()
		}
	}
	for _, c := range []struct {
		name   string
		blocks int64
		run    func(g *Group, one, all []byte) error
	}{
		{"AllReduce", 2, func(g *Group, one, _ []byte) error { return g.AllReduce(w.ctx, one, u8, reduce.Sum) }},
		{"Reduce", 1, func(g *Group, one, _ []byte) error { return g.Reduce(w.ctx, one, u8, reduce.Sum, 3) }},
		{"Broadcast", 1, func(g *Group, one, _ []byte) error { return g.Broadcast(w.ctx, one, u8, 3) }},
		{"AllGather", size, func(g *Group, one, all []byte) error { return g.AllGather(w.ctx, all, one, u8) }},
		{"ReduceScatter", size, func(g *Group, one, all []byte) error { return g.ReduceScatter(w.ctx, one, all, u8, reduce.Sum) }},
	} {
		crossed.Store(0)
		w.must(func(_ int, g *Group) error { return c.run(g, make([]byte, block), make([]byte, size*block)) })
		if got := crossed.Load(); got != c.blocks*block {
			t.Errorf("%s sent %d bytes between machines, want %d", c.name, got, c.blocks*block)
		}
	}
}

// limitedStore refuses a client's waits beyond a limit, as the leader does.
type limitedStore struct {
	*memoryStore
	waits atomic.Int32
}

func (s *limitedStore) Get(ctx context.Context, key string) ([]byte, error) {
	defer s.waits.Add(-1)
	if s.waits.Add(1) > proto.MaxWaits {
		return nil, errors.New("too many requests are waiting")
	}
	return s.memoryStore.Get(ctx, key)
}

func TestTheFirstRankOfALargeGroupWaitsForTheRest(t *testing.T) {
	w := planWorld(t, proto.MaxWaits+100, plainTCP)
	w.config.Store = &limitedStore{memoryStore: newMemoryStore()}
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	w.config.OnWait = func(string, []int) { cancel() }
	if err := w.open(0).World().Barrier(ctx); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

func TestATrimmedGroupHoldsNoBuffersAndStillWorks(t *testing.T) {
	w := newWorld(t, 5, mixed)
	for _, err := range w.each(func(_ int, g *Group) error {
		for range 2 {
			if err := g.AllReduce(w.ctx, make([]byte, 1<<20), reduce.Float32, reduce.Sum); err != nil {
				return err
			}
			g.Trim()
			if g.partial != nil || g.staging != nil {
				return errors.New("it has kept its buffers")
			}
		}
		return nil
	}) {
		if err != nil {
			t.Error(err)
		}
	}
}

func TestUnusedGroupsAreFreedUnlessTheyHaveFailed(t *testing.T) {
	w := newWorld(t, 2, sharedMemory)
	w.must(func(_ int, world *Group) (err error) {
		for i := 0; i < 100 && err == nil; i++ {
			g, _ := world.endpoint.Group(fmt.Sprint(i), world.ranks)
			err = g.Barrier(w.ctx)
		}
		return err
	})
	e := w.endpoints[0]
	awaitGroups := func(want int) {
		for left := want + 1; left > want; {
			if w.ctx.Err() != nil {
				t.Fatalf("%d groups are left, want %d", left, want)
			}
			runtime.GC()
			e.mu.Lock()
			left = len(e.groups)
			e.mu.Unlock()
		}
	}
	failing := func() *Group {
		g, _ := e.Group("failing", e.World().ranks)
		return g
	}
	failure := failing().Broadcast(w.ctx, nil, reduce.Uint8, 2)
	awaitGroups(2) // that, and the world
	if again := failing().Barrier(w.ctx); again != failure {
		t.Errorf("the group failed with %v, and made again says %v", failure, again)
	}
	e.BeginEpoch(1)
	awaitGroups(1)
}

func TestAClosedEndpointIsCollectedThoughItsCallbacksLeadToAGroup(t *testing.T) {
	ctx, owner := testContext(t), new(struct{ group *Group })
	e, err := Open(ctx, Config{Size: 1, Store: newMemoryStore(), OnFinish: func() { runtime.KeepAlive(owner) }})
	if err != nil {
		t.Fatal(err)
	}
	owner.group = e.World()
	e.Close()
	for left := weak.Make(e); left.Value() != nil; runtime.GC() {
		if ctx.Err() != nil {
			t.Fatal("it is still in memory")
		}
	}
}

// countingStore counts the reads of one host's ranks, and the distinct keys among them.
type countingStore struct {
	Store
	reads, distinct *atomic.Int64
	seen            *sync.Map
}

func (s countingStore) Get(ctx context.Context, key string) ([]byte, error) {
	s.reads.Add(1)
	if _, again := s.seen.LoadOrStore(key, true); !again {
		s.distinct.Add(1)
	}
	return s.Store.Get(ctx, key)
}

func TestARankReadsOnlyTheAddressesThatItDials(t *testing.T) {
	const perHost = 8
	for _, hosts := range []int{2, 4, 8} {
		var reads, distinct atomic.Int64
		size, letters, seen := hosts*perHost, "", make([]sync.Map, hosts)
		for rank := range size {
			letters += string(rune('a' + rank/perHost))
		}
		w := newWorld(t, size, network{"counted", func(c *Config) {
			place(c, letters)
			c.Store = countingStore{c.Store, &reads, &distinct, &seen[c.Rank/perHost]}
		}})
		w.must(w.barrier)
		amongLeaders := hosts * (hosts - 1)
		got, want := [2]int{int(reads.Load()), int(distinct.Load())}, [2]int{size*(perHost-1) + amongLeaders, size + amongLeaders}
		if got != want {
			t.Errorf("%d ranks made %v reads in all and distinct for each machine, want %v", size, got, want)
		}
	}
}
