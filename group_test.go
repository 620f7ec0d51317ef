package muster_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/muster/muster"
	"github.com/muster/muster/internal/host/port"
	"github.com/muster/muster/internal/job"
)

// reserveAddress gives a loopback address at which nobody but a rank 0 can listen.
func reserveAddress() (addr string, release func()) {
	held, err := port.Hold(0, job.PortRange{})
	must(err)
	return fmt.Sprintf("127.0.0.1:%d", held.Port), func() { held.Close() }
}

func meetingPoint(t *testing.T) string {
	t.Setenv("MUSTER_DIR", t.TempDir())
	addr, release := reserveAddress()
	t.Cleanup(release)
	return addr
}

// Ops are converted to the kernels' own by their values.
func TestEachOpIsTheKernelOfItsName(t *testing.T) {
	got := fmt.Sprint(muster.Sum, muster.Product, muster.Min, muster.Max, muster.Average)
	if want := "sum product min max average"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// joined runs body on each rank of a world whose ranks are goroutines.
func joined(t *testing.T, addr string, size int, body func(ctx context.Context, world *muster.Group) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var ranks sync.WaitGroup
	for rank := range size {
		ranks.Go(func() {
			world, err := muster.Join(ctx, rank, size, addr)
			if err == nil {
				err = errors.Join(body(ctx, world), world.Close(), world.Close())
			}
			if err != nil {
				t.Errorf("rank %d: %v", rank, err)
			}
		})
	}
	ranks.Wait()
}

func expect[T comparable](what string, err error, got []T, want ...T) error {
	if err != nil || !slices.Equal(got, want) {
		return fmt.Errorf("%s gave %v, %v; want %v", what, got, err, want)
	}
	return nil
}

func refused(err error, text string) error {
	if err == nil || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("got the error %v; want one with %q", err, text)
	}
	return nil
}

func TestEveryCollective(t *testing.T) {
	joined(t, meetingPoint(t), 2, func(ctx context.Context, g *muster.Group) error {
		var errs []error
		r := g.Rank()
		check := func(what string, err error, got []int, wants ...[]int) {
			errs = append(errs, expect(what, err, got, wants[r%len(wants)]...))
		}
		mine := func() []int { return []int{10*r + 1, 10*r + 2} }
		data, one, all := mine(), []int{0}, make([]int, 4)
		check("AllReduce", muster.AllReduce(ctx, g, data, muster.Product), data, []int{11, 24})
		data = mine()
		check("Reduce", muster.Reduce(ctx, g, data, muster.Sum, 1), data, []int{1, 2}, []int{12, 14})
		check("Broadcast", muster.Broadcast(ctx, g, data, 1), data, []int{12, 14})
		check("Gather", muster.Gather(ctx, g, all, mine(), 1), all, []int{0, 0, 0, 0}, []int{1, 2, 11, 12})
		check("AllGather", muster.AllGather(ctx, g, all, mine()), all, []int{1, 2, 11, 12})
		check("Scatter", muster.Scatter(ctx, g, one, mine(), 1), one, []int{11}, []int{12})
		check("ReduceScatter", muster.ReduceScatter(ctx, g, one, mine(), muster.Average), one, []int{6}, []int{7})
		check("AllToAll", muster.AllToAll(ctx, g, data, mine()), data, []int{1, 11}, []int{2, 12})
		got := all[:4*r]
		check("AllToAllUneven", muster.AllToAllUneven(ctx, g, got, mine(), []int{2 * r, 2 * r}, []int{0, 2}), got,
			[]int{}, []int{1, 2, 11, 12})
		errs = append(errs, muster.Send(ctx, g, mine(), 1-r, 7))
		check("Recv", muster.Recv(ctx, g, data, 1-r, 7), data, []int{11, 12}, []int{1, 2})
		return errors.Join(append(errs, g.Barrier(ctx))...)
	})
}

func maximum[T muster.Element](ctx context.Context, g *muster.Group, less, more T) error {
	data := []T{less, more}
	if g.Rank() == 1 {
		slices.Reverse(data)
	}
	return expect(fmt.Sprintf("Max of %T", less), muster.AllReduce(ctx, g, data, muster.Max), data, more, more)
}

func TestElementTypes(t *testing.T) {
	type celsius float32
	joined(t, meetingPoint(t), 2, func(ctx context.Context, g *muster.Group) error {
		halves, brains := []muster.Float16{muster.NewFloat16(1.5)}, []muster.BFloat16{muster.NewBFloat16(1.5)}
		err := errors.Join(muster.AllReduce(ctx, g, halves, muster.Sum), muster.AllReduce(ctx, g, brains, muster.Sum))
		return errors.Join(
			expect("Sum of 16-bit floats", err, []float32{halves[0].Float32(), brains[0].Float32()}, 3, 3),
			maximum[int8](ctx, g, -1, 1), maximum[int16](ctx, g, -1, 1), maximum[int32](ctx, g, -1, 1),
			maximum[int64](ctx, g, -1, 1), maximum[int](ctx, g, -1, 1),
			maximum[uint8](ctx, g, 1, 1<<7), maximum[uint16](ctx, g, 1, 1<<15), maximum[uint32](ctx, g, 1, 1<<31),
			maximum[uint64](ctx, g, 1, 1<<63), maximum[uint](ctx, g, 1, 1<<63),
			maximum[float32](ctx, g, -2, -1), maximum[float64](ctx, g, -2, -1), maximum[celsius](ctx, g, -2, -1),
		)
	})
}

func TestNamedGroups(t *testing.T) {
	joined(t, meetingPoint(t), 4, func(ctx context.Context, world *muster.Group) error {
		r := world.Rank()
		members := func(name string, want ...int) error {
			g, found := world.Lookup(name)
			if !found {
				return fmt.Errorf("there is no group %q", name)
			}
			got := make([]int, g.Size())
			err := muster.AllGather(ctx, g, got, []int{r})
			return errors.Join(expect(name, err, got, want...), expect(name+"'s Ranks", nil, g.Ranks(), want...))
		}
		mesh, err := world.Mesh(muster.Axis{Name: "pp", Size: 2}, muster.Axis{Name: "tp", Size: 2})
		if err != nil {
			return err
		}
		errs := []error{members("pp", r%2, r%2+2), members("tp", r&2, r&2+1)}
		_, err = world.Mesh(muster.Axis{Name: "dp", Size: 3})
		errs = append(errs, refused(err, "(dp=3) does not fit a group of 4"))
		_, err = world.Subgroup("tp", r)
		errs = append(errs, refused(err, `the name "tp" belongs to`), mesh["tp"].Close())
		_, err = mesh["pp"].Subgroup("tp", 1, 0)
		errs = append(errs, err, members("tp", r%2+2, r%2))

		rest, err := world.Split(ctx, "rest", min(r-1, 0), -r)
		errs = append(errs, err)
		if r > 0 {
			errs = append(errs, members("rest", 3, 2, 1))
		} else if rest != nil {
			errs = append(errs, errors.New("a negative color gave a group"))
		}
		return errors.Join(append(errs, world.Barrier(ctx))...)
	})
}

func TestJoiningAgain(t *testing.T) {
	addr := meetingPoint(t)
	for _, size := range []int{3, 1, 2} {
		joined(t, addr, size, func(ctx context.Context, g *muster.Group) error {
			count := []int{1}
			return expect("AllReduce", muster.AllReduce(ctx, g, count, muster.Sum), count, size)
		})
	}
}

func TestLibrariesShareTheWorld(t *testing.T) {
	t.Setenv("MUSTER_DIR", t.TempDir())
	ctx := t.Context()
	initialize := func() *muster.Group {
		g, err := muster.Init(ctx)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { g.Close() })
		return g
	}
	first, second := initialize(), initialize()
	first.Subgroup("tp", 0)
	first.Close()
	first.Close()
	if err := first.Barrier(ctx); !errors.Is(err, muster.ErrClosed) {
		t.Errorf("a closed group's Barrier gave %v", err)
	}
	if tp, found := second.Lookup("tp"); !found || tp.Barrier(ctx) != nil {
		t.Error("the second library cannot use the first one's group")
	}
	second.Close()
	if _, found := initialize().Lookup("tp"); found {
		t.Error("a group outlived its world")
	}
}

func TestAMissingRankIsNamed(t *testing.T) {
	for _, absent := range []int{0, 2} {
		joined(t, meetingPoint(t), 3, func(ctx context.Context, g *muster.Group) error {
			if err := g.Barrier(ctx); err != nil || g.Rank() == absent {
				return err
			}
			err := g.Barrier(ctx)
			died, ok := errors.AsType[*muster.RankDiedError](err)
			if !ok || died.Rank != absent {
				return fmt.Errorf("without rank %d, Barrier gave %v", absent, err)
			}
			return refused(err, fmt.Sprintf("lost rank %d", died.Rank))
		})
	}
}

func TestADeadlineListsWhoWasMissing(t *testing.T) {
	over := make(chan struct{})
	joined(t, meetingPoint(t), 2, func(ctx context.Context, g *muster.Group) error {
		if err := g.Barrier(ctx); err != nil || g.Rank() == 1 {
			<-over
			return err
		}
		defer close(over)
		ctx, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
		defer cancel()
		err := g.Barrier(ctx)
		if late, ok := errors.AsType[*muster.TimeoutError](err); ok && errors.Is(err, context.DeadlineExceeded) {
			return expect("the timeout's Ranks", nil, late.Ranks, 1)
		}
		return fmt.Errorf("Barrier gave %v", err)
	})
}

func TestBadSteeringIsRefused(t *testing.T) {
	for _, name := range []string{"MUSTER_TRANSPORT", "MUSTER_ENCRYPT"} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("MUSTER_DIR", t.TempDir())
			t.Setenv(name, "udp")
			_, err := muster.Init(t.Context())
			if err := refused(err, name); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestCallsDoNotAllocate(t *testing.T) {
	joined(t, meetingPoint(t), 1, func(ctx context.Context, g *muster.Group) error {
		data := make([]float32, 256)
		return expect("counting allocations", nil, []float64{testing.AllocsPerRun(100, func() {
			muster.AllReduce(ctx, g, data, muster.Sum)
			g.Barrier(ctx)
		})}, 0)
	})
}

func TestClosedGroupsFreeTheirMemory(t *testing.T) {
	const groups = 20_000
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	joined(t, meetingPoint(t), 1, func(ctx context.Context, world *muster.Group) error {
		before := heap()
		for i := range groups {
			g, err := world.Subgroup(fmt.Sprint(i), 0)
			if err != nil {
				return err
			}
			if err := errors.Join(g.Barrier(ctx), g.Close(), g.Barrier(ctx)); err != nil {
				return err
			}
		}
		for grown := heap() - before; grown > 50*groups; grown = heap() - before { // cleanups run after a collection
			if ctx.Err() != nil {
				return fmt.Errorf("%d bytes are left for each group", grown/groups)
			}
		}
		return nil
	})
}
