package muster_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/muster/muster"
)

type joining struct {
	world *muster.Group
	err   error
}

// startJoining calls Join in the background. The test's end cancels it, or closes its world.
func startJoining(ctx context.Context, t *testing.T, rank, size int, addr string) <-chan joining {
	result := make(chan joining, 1)
	var call sync.WaitGroup
	var world *muster.Group
	call.Go(func() {
		var err error
		world, err = muster.Join(ctx, rank, size, addr)
		result <- joining{world, err}
	})
	t.Cleanup(func() {
		call.Wait()
		if world != nil {
			world.Close()
		}
	})
	return result
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func TestJoinInAnyOrder(t *testing.T) {
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {1, 0, 2}} {
		ctx, addr := within(t, time.Minute), "tcp://"+meetingPoint(t)
		var ranks sync.WaitGroup
		for _, rank := range order {
			result := startJoining(ctx, t, rank, 3, addr)
			ranks.Go(func() {
				j, all := <-result, make([]int, 3)
				if j.err == nil {
					j.err = muster.AllGather(ctx, j.world, all, []int{rank})
				}
				if err := expect(fmt.Sprint("joining in the order ", order), j.err, all, 0, 1, 2); err != nil {
					t.Error(err)
				}
			})
			time.Sleep(30 * time.Millisecond) // only makes the order likely
		}
		ranks.Wait()
	}
}

func TestJoinRefusesBadArguments(t *testing.T) {
	for _, c := range []struct {
		rank, size int
		addr, want string
	}{
		{2, 2, "127.0.0.1:1", "no rank 2 in a world of 2"},
		{-1, 2, "127.0.0.1:1", "no rank -1"},
		{0, 0, "127.0.0.1:1", "world of 0"},
		{0, 2, "127.0.0.1", "127.0.0.1"},
	} {
		_, err := muster.Join(within(t, time.Minute), c.rank, c.size, c.addr)
		if err := refused(err, c.want); err != nil {
			t.Error(err)
		}
	}
}

func TestJoinNamesADuplicateRank(t *testing.T) {
	ctx, addr := within(t, time.Minute), meetingPoint(t)
	startJoining(ctx, t, 0, 3, addr)
	var j joining
	select {
	case j = <-startJoining(ctx, t, 1, 3, addr):
	case j = <-startJoining(ctx, t, 1, 3, addr):
	}
	if err := refused(j.err, "rank 1 is claimed twice"); err != nil || ctx.Err() != nil {
		t.Error(err, ctx.Err())
	}
}

func TestJoinNamesASizeThatDisagrees(t *testing.T) {
	ctx, addr := within(t, time.Minute), meetingPoint(t)
	startJoining(ctx, t, 0, 2, addr)
	j := <-startJoining(ctx, t, 1, 3, addr)
	if err := errors.Join(refused(j.err, "has size 3"), refused(j.err, "has 2"), ctx.Err()); err != nil {
		t.Error(err)
	}
}

func TestJoinNamesTheRanksThatNeverCome(t *testing.T) {
	for _, c := range []struct {
		size    int
		present []int // the first of them has the deadline
		missing []int
		want    string
	}{
		{3, []int{0}, []int{1, 2}, "ranks 1-2 of 3"},
		{3, []int{0, 1}, []int{2}, "rank 2 of 3"},
		{3, []int{1, 0}, []int{2}, "rank 2 of 3"},
		{2, []int{1}, []int{0}, "rank 0"},
	} {
		addr := meetingPoint(t)
		for _, rank := range c.present[1:] {
			startJoining(t.Context(), t, rank, c.size, addr)
		}
		_, err := muster.Join(within(t, time.Second), c.present[0], c.size, addr)
		late, ok := errors.AsType[*muster.TimeoutError](err)
		if !ok || !slices.Equal(late.Ranks, c.missing) || !errors.Is(err, context.DeadlineExceeded) || refused(err, c.want) != nil {
			t.Errorf("with ranks %v of %d, Join gave %#v", c.present, c.size, err)
		}
	}
}
