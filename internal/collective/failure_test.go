package collective

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/muster/muster/internal/collective/reduce"
	"github.com/muster/muster/internal/job"
)

func TestMismatchesShowBothSides(t *testing.T) {
	type call func(context.Context, *Group) error
	sum := func(count int, t reduce.Type, op reduce.Op) call {
		return func(ctx context.Context, g *Group) error {
			return g.AllReduce(ctx, make([]byte, count*t.Size()), t, op)
		}
	}
	cast := func(root int) call {
		return func(ctx context.Context, g *Group) error {
			return g.Broadcast(ctx, make([]byte, 4), reduce.Uint8, root)
		}
	}
	wait := func(ctx context.Context, g *Group) error { return g.Barrier(ctx) }
	usual, usualText := sum(4, reduce.Float32, reduce.Sum), "AllReduce(sum, 4 float32)"
	cases := []struct {
		most, odd         call
		mostText, oddText string
	}{
		{usual, sum(5, reduce.Float32, reduce.Sum), usualText, "AllReduce(sum, 5 float32)"},
		{usual, sum(400_000, reduce.Float32, reduce.Sum), usualText, "AllReduce(sum, 400000 float32)"},
		{usual, sum(4, reduce.Int32, reduce.Sum), usualText, "AllReduce(sum, 4 int32)"},
		{usual, sum(4, reduce.Float32, reduce.Max), usualText, "AllReduce(max, 4 float32)"},
		{usual, wait, usualText, "Barrier"},
		{wait, cast(1), "Barrier", "Broadcast(4 uint8, root 1)"},
		{cast(2), cast(0), "root 2", "root 0"}, // when rank 2 is the odd one, nobody thinks that it is the root
	}
	onEachNetwork(t, func(t *testing.T, n network) {
		w, epoch := newWorld(t, 4, n), uint64(0)
		for _, c := range cases {
			for odd := range 4 {
				epoch++
				w.must(func(rank int, g *Group) error {
					g.endpoint.BeginEpoch(epoch)
					call := c.most
					if rank == odd {
						call = c.odd
					}
					err := call(w.ctx, g)
					if again := g.Barrier(w.ctx); again != err {
						return fmt.Errorf("the group failed with %v, and then said %v", err, again)
					}
					return expect(err, Mismatch, nil, c.mostText, c.oddText)
				})
			}
		}
	})
}

func TestUnevenBlocksMustAgree(t *testing.T) {
	w := newWorld(t, 2, sharedMemory)
	errs := w.each(func(rank int, g *Group) error {
		return g.AllToAll(w.ctx, make([]byte, 2), make([]byte, 2+rank), reduce.Uint8, nil, []int{1 + rank, 1})
	})
	if err := expect(errs[0], Mismatch, []int{0, 1}, "0 expects AllToAll(1 uint8)", "1 sent AllToAll(2 uint8)"); err != nil {
		t.Fatal(err)
	}
}

func TestBadArgumentsFailEveryRank(t *testing.T) {
	w, b := newWorld(t, 2, sharedMemory), make([]byte, 16)
	ctx, u8, epoch := w.ctx, reduce.Uint8, uint64(0)
	for text, call := range map[string]func(*Group) error{
		"not an element type": func(g *Group) error { return g.AllReduce(ctx, b, 99, reduce.Sum) },
		"not a reduction":     func(g *Group) error { return g.AllReduce(ctx, b, u8, 99) },
		"whole number":        func(g *Group) error { return g.AllReduce(ctx, b[:7], reduce.Int32, reduce.Sum) },
		"no rank 2":           func(g *Group) error { return g.Broadcast(ctx, b, u8, 2) },
		"no rank -1":          func(g *Group) error { return g.Recv(ctx, b, u8, -1, 0) },
		"itself":              func(g *Group) error { return g.Send(ctx, b, u8, 0, 0) },
		"buffer of 6, not 16": func(g *Group) error { return g.AllGather(ctx, b, b[:3], u8) },
		"buffer of 8, not 0":  func(g *Group) error { return g.Gather(ctx, nil, b[:4], u8, 0) },
		"buffer of 4, not 0":  func(g *Group) error { return g.Scatter(ctx, b[:2], nil, u8, 0) },
		"this rank's block":   func(g *Group) error { return g.ReduceScatter(ctx, b[1:9], b, u8, reduce.Sum) },
		"overlaps":            func(g *Group) error { return g.AllToAll(ctx, b, b, u8, nil, nil) },
		"equal blocks":        func(g *Group) error { return g.AllToAll(ctx, b[:3], b[8:], u8, nil, nil) },
		"1 counts":            func(g *Group) error { return g.AllToAll(ctx, b[:8], b[8:], u8, []int{8}, nil) },
		"block of -1":         func(g *Group) error { return g.AllToAll(ctx, b[:8], b[8:], u8, []int{-1, 9}, nil) },
		"come to 7":           func(g *Group) error { return g.AllToAll(ctx, b[:8], b[8:], u8, nil, []int{4, 3}) },
		"sends itself 4":      func(g *Group) error { return g.AllToAll(ctx, b[:8], b[8:], u8, []int{3, 5}, nil) },
	} {
		epoch++
		w.must(func(rank int, g *Group) error {
			g.endpoint.BeginEpoch(epoch)
			if rank == 0 {
				return expect(call(g), Invalid, []int{0}, text)
			}
			return expect(g.Barrier(ctx), Invalid, []int{0}, text)
		})
	}
}

// onWait records the reports of each rank of a world that has not been opened yet.
func onWait(w *world) []chan string {
	reports := make([]chan string, len(w.endpoints))
	for rank := range reports {
		reports[rank] = make(chan string, 100)
		w.config.OnWait = func(what string, missing []int) { reports[rank] <- fmt.Sprint(what, missing) }
		w.open(rank)
	}
	return reports
}

// expiring is a context whose deadline passes when the test says.
type expiring struct {
	context.Context
	done chan struct{}
}

func (c expiring) Done() <-chan struct{} { return c.done }

func (c expiring) Err() error {
	select {
	case <-c.done:
		return context.DeadlineExceeded
	default:
		return nil
	}
}

func TestLongWaitsAndDeadlinesNameWhoIsMissing(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		t.Parallel()
		// In the mixed network, neither of the absent is a leader, and rank 5 is on a host of its own.
		w, absent := planWorld(t, 6, n), []int{3, 4}
		knownTo := func(rank int) []int {
			if n.name == oneTree.name && rank == 5 { // it hears only from its parent, which is rank 4
				return []int{4}
			}
			return absent
		}
		reports := onWait(w)
		ctx := expiring{context.Background(), make(chan struct{})}
		go func() {
			defer close(ctx.done)
			for _, rank := range []int{0, 1, 2, 5} {
				for report := ""; report != fmt.Sprint(`Barrier in group "world"`, knownTo(rank)) && w.ctx.Err() == nil; {
					select {
					case report = <-reports[rank]:
					case <-w.ctx.Done():
						t.Errorf("rank %d last reported %q", rank, report)
					}
				}
			}
		}()
		w.must(func(rank int, g *Group) error {
			if slices.Contains(absent, rank) {
				return nil
			}
			err := g.Barrier(ctx)
			if !errors.Is(err, context.DeadlineExceeded) {
				return fmt.Errorf("%v is no deadline", err)
			}
			if last := <-reports[rank]; last != "[]" {
				return fmt.Errorf("the wait ended with the report %q", last)
			}
			return expect(err, Timeout, knownTo(rank), "waiting for "+job.RankSet(knownTo(rank)).Named())
		})
	})
}

func TestEveryRankLearnsWhoNeverOpened(t *testing.T) {
	// First a member of each of two hosts, then two leaders.
	for _, absent := range [][]int{{3, 4}, {2, 5}} {
		t.Run(fmt.Sprint(absent), func(t *testing.T) {
			t.Parallel()
			w := planWorld(t, 7, mixed)
			ctx, cancel := context.WithCancel(w.ctx)
			defer cancel()
			var told sync.WaitGroup
			for rank := range 7 {
				if !slices.Contains(absent, rank) {
					told.Add(1)
					done := sync.OnceFunc(told.Done)
					context.AfterFunc(ctx, done)
					w.config.OnWait = func(_ string, missing []int) {
						// A rank whose own leader is absent hears of no other host.
						if slices.Equal(missing, absent) || (rank == 3 || rank == 6) && slices.Equal(missing, []int{2}) {
							done()
						}
					}
					w.open(rank)
				}
			}
			go func() {
				told.Wait()
				cancel()
			}()
			w.must(func(_ int, g *Group) error { return expect(g.Barrier(ctx), Canceled, nil) })
		})
	}
}

func TestDeadlineNamesARankThatNeverOpened(t *testing.T) {
	w := planWorld(t, 2, sharedMemory)
	ctx, cancel := context.WithTimeout(w.ctx, 300*time.Millisecond)
	defer cancel()
	if err := expect(w.open(0).World().Barrier(ctx), Timeout, []int{1}, "rank 1"); err != nil {
		t.Fatal(err)
	}
}

func TestCancellingFailsTheOthersByName(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, 5, n)
		ctx, cancel := context.WithCancelCause(w.ctx)
		w.must(w.barrier)
		time.AfterFunc(20*time.Millisecond, func() { cancel(errors.New("user quit")) })
		w.must(func(rank int, g *Group) error {
			switch rank {
			case 1: // late, which must not hold up the news
				return nil
			case 3:
				err := g.Barrier(ctx)
				if !errors.Is(err, context.Canceled) {
					return fmt.Errorf("%v is no cancellation", err)
				}
				return nil
			}
			return expect(g.Barrier(w.ctx), Canceled, []int{3}, "rank 3 gave up", "user quit")
		})
	})
}

func TestARankThatLeavesFailsTheOthersByName(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		for _, linked := range []bool{false, true} {
			w := newWorld(t, 4, n)
			if linked {
				w.must(w.barrier)
			}
			w.endpoints[3].Close()
			w.must(func(rank int, g *Group) error {
				if rank == 3 {
					return expect(g.Barrier(w.ctx), Closed, []int{3})
				}
				return expect(g.Barrier(w.ctx), Gone, []int{3}, "rank 3")
			})
		}
	})
}

func TestFailReachesARankWithOrWithoutALink(t *testing.T) {
	cause := errors.New("killed by signal 9")
	onEachNetwork(t, func(t *testing.T, n network) {
		t.Parallel()
		for _, linked := range []bool{false, true} {
			w := planWorld(t, 2, n)
			e := w.open(0)
			if linked {
				w.open(1)
				w.must(w.barrier)
			}
			time.AfterFunc(10*time.Millisecond, func() { e.Fail(1, cause) })
			err := e.World().Barrier(w.ctx)
			if wrong := expect(err, Gone, []int{1}, "rank 1", "signal 9"); wrong != nil || !errors.Is(err, cause) {
				t.Fatal(wrong, err)
			}
		}
	})
}

func TestAVictimThatNeverSpokeIsNotBlamed(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		for _, linked := range []bool{false, true} {
			w := newWorld(t, 3, n)
			for l := w.endpoints[0].links[1]; linked && l.chunk() == 0 && w.ctx.Err() == nil; runtime.Gosched() {
				l.connect()
			}
			w.endpoints[2].Close()
			w.endpoints[1].Close()
			e := w.endpoints[0]
			e.Fail(2, errors.New("killed"))
			e.Fail(1, errors.New("exited with status 1"))
			if err := expect(e.World().Barrier(w.ctx), Gone, []int{2}, "killed"); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func TestWhatARankSentBeforeLeavingArrives(t *testing.T) {
	want := bytes.Repeat([]byte("last words"), 60_000)
	onEachNetwork(t, func(t *testing.T, n network) {
		w, left := newWorld(t, 4, n), make(chan struct{})
		w.must(func(rank int, g *Group) error {
			data := make([]byte, len(want))
			if rank == 0 {
				defer close(left)
				err := errors.Join(g.Send(w.ctx, want[:10], reduce.Uint8, 3, 7), g.Broadcast(w.ctx, want, reduce.Uint8, 0))
				g.endpoint.Close()
				for _, e := range w.endpoints {
					e.Fail(0, errors.New("exited"))
				}
				return err
			}
			err := g.Broadcast(w.ctx, data, reduce.Uint8, 0)
			<-left
			if rank == 3 {
				clear(data[:10])
				err = errors.Join(err, g.Recv(w.ctx, data[:10], reduce.Uint8, 0, 7))
			}
			if err == nil && !bytes.Equal(data, want) {
				return errors.New("wrong data")
			}
			return err
		})
	})
}

func TestRanksWithDifferentKeysDoNotConnect(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w := planWorld(t, 2, n)
		w.open(0)
		w.config.Key = []byte("another key")
		w.open(1)
		w.must(func(rank int, g *Group) error { return expect(g.Barrier(w.ctx), Gone, []int{1 - rank}, "key") })
	})
}

func TestLinksUseTheRightTransport(t *testing.T) {
	for _, c := range []struct {
		network
		shared []int // with rank 0, among the ranks that it is linked to
	}{{sharedMemory, []int{1, 2, 3, 4}}, {plainTCP, nil}, {encrypted, nil}, {mixed, []int{1, 4}}} {
		w := newWorld(t, 5, c.network)
		w.must(w.barrier)
		var shared []int
		for _, l := range w.endpoints[0].links[1:] {
			if l.chunk() > 0 && l.shared {
				shared = append(shared, l.rank)
			}
		}
		if !slices.Equal(shared, c.shared) {
			t.Errorf("%s: rank 0 shares memory with %v, want %v", c.name, shared, c.shared)
		}
	}
}

func TestRanksThatOnlySeemToShareAMachineUseTCP(t *testing.T) {
	w := newWorld(t, 2, sharedMemory)
	for _, e := range w.endpoints {
		key := e.addressKey(e.config.Rank)
		value, _ := w.config.Store.Get(w.ctx, key)
		_ = w.config.Store.Set(w.ctx, key, bytes.Replace(value, []byte(e.address.Socket), []byte(e.address.Socket+"-away"), 1))
	}
	w.must(w.barrier)
	if w.endpoints[0].links[1].shared {
		t.Fatal("the link is shared memory")
	}
}

func TestListenersStayOnLoopbackUnlessARankIsElsewhere(t *testing.T) {
	for other, want := range map[string]string{"127.0.0.2": "127.0.0.1", "192.0.2.1": ""} {
		w, got := planWorld(t, 2, sharedMemory), "not called"
		w.config.Hosts = []string{"127.0.0.1", other}
		w.config.Listen = func(host string) (net.Listener, error) {
			got = host
			return net.Listen("tcp", "127.0.0.1:0")
		}
		w.open(0)
		if got != want {
			t.Errorf("beside %s it listens on %q, want %q", other, got, want)
		}
	}
}

func TestBadGroupsAreRefused(t *testing.T) {
	e := planWorld(t, 3, sharedMemory).open(0)
	for text, ranks := range map[string][]int{"no rank 3": {0, 3}, "twice": {0, 1, 1}, "not in": {1, 2}} {
		if _, err := e.Group("g", ranks); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%v: got %v, want %q", ranks, err, text)
		}
	}
	if g, _ := e.Group("world", []int{0, 1, 2}); g != e.World() {
		t.Error("the same name and ranks gave another group")
	}
}

func TestCloseEndsCallsAndFreesEverything(t *testing.T) {
	held := func() [3]int {
		descriptors, _ := os.ReadDir("/proc/self/fd")
		maps, _ := os.ReadFile("/proc/self/maps")
		return [3]int{len(descriptors), bytes.Count(maps, []byte("memfd:muster")), runtime.NumGoroutine()}
	}
	w := planWorld(t, 4, mixed)
	var before [3]int
	for generation := range 3 {
		w.config.Generation = generation
		for rank := range 4 {
			w.open(rank)
		}
		w.must(w.barrier)
		time.AfterFunc(10*time.Millisecond, w.endpoints[0].Close)
		if err := expect(w.endpoints[0].World().Barrier(w.ctx), Closed, []int{0}); err != nil {
			t.Fatal(err)
		}
		for _, e := range w.endpoints {
			e.Close()
		}
		if generation == 0 { // the runtime now has its poller
			before = held()
		}
	}
	for held()[2] > before[2] && w.ctx.Err() == nil {
		runtime.Gosched() // a goroutine counts until just after it has said that it is done
	}
	if after := held(); after[0] > before[0] || after[1] > 0 || after[2] > before[2] {
		t.Fatalf("descriptors, mappings and goroutines went from %v to %v", before, after)
	}
}
