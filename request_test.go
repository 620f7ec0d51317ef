package muster_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/muster/muster"
)

// large is more elements than can be sent before their Recv has begun.
const large = 1 << 18

func waitAll(requests ...*muster.Request) (err error) {
	for _, request := range slices.Backward(requests) {
		err = errors.Join(err, request.Wait())
	}
	return err
}

func TestEveryRequest(t *testing.T) {
	joined(t, meetingPoint(t), 2, func(ctx context.Context, g *muster.Group) error {
		r := g.Rank()
		mine := func() []int { return []int{10*r + 1, 10*r + 2} }
		var requests []*muster.Request
		var checks []func() error
		check := func(what string, request *muster.Request, got []int, wants ...[]int) {
			requests = append(requests, request)
			checks = append(checks, func() error { return expect(what, request.Wait(), got, wants[r%len(wants)]...) })
		}
		if r == 1 { // rank 0 starts everything while rank 1 has started nothing
			if _, err := g.Store().Get(ctx, "started"); err != nil {
				return err
			}
		}
		data := mine()
		check("AllReduce", muster.StartAllReduce(ctx, g, data, muster.Product), data, []int{11, 24})
		data = mine()
		check("Reduce", muster.StartReduce(ctx, g, data, muster.Sum, 1), data, []int{1, 2}, []int{12, 14})
		data = mine()
		check("Broadcast", muster.StartBroadcast(ctx, g, data, 1), data, []int{11, 12})
		data = make([]int, 4)
		check("Gather", muster.StartGather(ctx, g, data, mine(), 1), data, []int{0, 0, 0, 0}, []int{1, 2, 11, 12})
		data = make([]int, 4)
		check("AllGather", muster.StartAllGather(ctx, g, data, mine()), data, []int{1, 2, 11, 12})
		data = []int{0}
		check("Scatter", muster.StartScatter(ctx, g, data, mine(), 1), data, []int{11}, []int{12})
		data = []int{0}
		check("ReduceScatter", muster.StartReduceScatter(ctx, g, data, mine(), muster.Max), data, []int{11}, []int{12})
		data = mine()
		check("AllToAll", muster.StartAllToAll(ctx, g, data, mine()), data, []int{1, 11}, []int{2, 12})
		data, counts := make([]int, 4*r), []int{0, 2}
		check("AllToAllUneven", muster.StartAllToAllUneven(ctx, g, data, mine(), []int{2 * r, 2 * r}, counts), data,
			[]int{}, []int{1, 2, 11, 12})
		clear(counts)
		data = make([]int, large)
		check("Send", muster.StartSend(ctx, g, slices.Repeat([]int{r + 1}, large), 1-r, 7), nil, nil)
		check("Recv", muster.StartRecv(ctx, g, data, 1-r, 7), data, slices.Repeat([]int{2 - r}, large))
		check("Barrier", g.StartBarrier(ctx), nil, nil)
		errs := []error{g.Store().Set(ctx, "started", nil)}

		for _, request := range requests {
			<-request.Done() // with no Wait to help it along
		}
		for _, check := range checks {
			errs = append(errs, check())
		}
		return errors.Join(errs...)
	})
}

func TestRequestsAndBlockingCallsKeepOneOrder(t *testing.T) {
	const calls = 200
	joined(t, meetingPoint(t), 3, func(ctx context.Context, g *muster.Group) error {
		r := g.Rank()
		to, from := (r+1)%3, (r+2)%3
		sums, got, want := make([]int, calls), make([]int, calls), make([]int, calls)
		var requests []*muster.Request
		var errs []error
		for i := range calls {
			sums[i], want[i] = i*(r%2), i
			if i%(5+r) == 0 {
				errs = append(errs, muster.AllReduce(ctx, g, sums[i:i+1], muster.Sum),
					muster.Send(ctx, g, []int{i}, to, 0), muster.Recv(ctx, g, got[i:i+1], from, 0))
			} else {
				requests = append(requests, muster.StartAllReduce(ctx, g, sums[i:i+1], muster.Sum),
					muster.StartSend(ctx, g, []int{i}, to, 0), muster.StartRecv(ctx, g, got[i:i+1], from, 0))
			}
		}
		_, err := g.Split(ctx, "after", 0, 0)
		err = errors.Join(append(errs, err, waitAll(requests...))...)
		return errors.Join(expect("the sums", err, sums, want...), expect("the messages", nil, got, want...))
	})
}

func TestRequestsFailAsCallsDo(t *testing.T) {
	joined(t, meetingPoint(t), 2, func(ctx context.Context, world *muster.Group) error {
		g, _ := world.Subgroup("mismatched", 0, 1)
		first, second := muster.StartAllReduce(ctx, g, make([]int, 1+g.Rank()), muster.Sum), g.StartBarrier(ctx)
		errs := []error{refused(second.Wait(), "do not match"), refused(first.Wait(), "do not match"), world.Barrier(ctx)}
		if world.Rank() == 1 {
			return errors.Join(append(errs, world.Barrier(ctx))...)
		}

		g, _ = world.Subgroup("cancelled", 0, 1)
		cancellable, cancel := context.WithCancel(ctx)
		first, second = g.StartBarrier(ctx), g.StartBarrier(cancellable)
		cancel() // the one that is still queued
		errs = append(errs, refused(second.Wait(), "rank 0 gave up"), refused(first.Wait(), "rank 0 gave up"))

		orphan := muster.StartRecv(ctx, world, []int{0}, 1, 0)
		errs = append(errs, world.Barrier(ctx))
		if died, ok := errors.AsType[*muster.RankDiedError](orphan.Wait()); !ok || died.Rank != 1 {
			errs = append(errs, fmt.Errorf("a Recv from a rank that left gave %v", orphan.Wait()))
		}
		return errors.Join(errs...)
	})
}

func TestACancelledFirstCallTakesTheOthersAlong(t *testing.T) {
	for range 5 { // it may or may not be the one that opens the links
		ended := make(chan struct{})
		joined(t, meetingPoint(t), 2, func(ctx context.Context, g *muster.Group) error {
			if g.Rank() == 1 {
				<-ended
				return nil
			}
			defer close(ended)
			cancelled, cancel := context.WithCancel(ctx)
			cancel()
			for i, request := range []*muster.Request{g.StartBarrier(ctx), g.StartBarrier(cancelled)} {
				if err := request.Wait(); !errors.Is(err, context.Canceled) {
					return fmt.Errorf("request %d gave %v", i, err)
				}
			}
			return nil
		})
	}
}

func TestClosingEndsRequests(t *testing.T) {
	closed := make(chan struct{})
	joined(t, meetingPoint(t), 2, func(ctx context.Context, g *muster.Group) error {
		if err := g.Barrier(ctx); err != nil || g.Rank() == 1 {
			<-closed
			return err
		}
		defer close(closed)
		requests := []*muster.Request{g.StartBarrier(ctx), g.StartBarrier(ctx)}
		g.Close()
		for i, request := range append(requests, g.StartBarrier(ctx)) {
			if err := request.Wait(); !errors.Is(err, muster.ErrClosed) {
				return fmt.Errorf("request %d gave %v", i, err)
			}
		}
		return nil
	})
}

// leaveRequests has rank 0 start calls that rank 1 never makes, or has both make one.
var leaveRequests = muster.Register("leave requests", func(ctx context.Context, g *muster.Group, leave bool) (int, error) {
	count := []int{1}
	if !leave {
		err := muster.StartAllReduce(ctx, g, count, muster.Sum).Wait()
		return count[0], err
	}
	for range 50 * (1 - g.Rank()) {
		muster.StartAllReduce(context.WithoutCancel(ctx), g, []int{100}, muster.Sum)
	}
	return 0, nil
})

func TestRequestsDoNotOutliveTheirTask(t *testing.T) {
	ctx, pool := startPool(t, 2)
	for range 20 {
		leaveRequests.Submit(ctx, pool, true)
		sums, err := leaveRequests.Scatter(ctx, pool, []bool{false, false})
		if err := expect("the next task", err, sums, 2, 2); err != nil {
			t.Fatal(err)
		}
	}
}

func TestRecvAnyOutlastsSendersThatLeave(t *testing.T) {
	left := make(chan struct{})
	joined(t, meetingPoint(t), 3, func(ctx context.Context, g *muster.Group) error {
		if err := g.Barrier(ctx); err != nil {
			return err
		}
		message := slices.Repeat([]int{g.Rank()}, large)
		switch g.Rank() {
		case 1:
			defer close(left)
			return errors.Join(muster.Send(ctx, g, []int{-1}, 0, 4), muster.Send(ctx, g, message, 0, 5), g.Close())
		case 2:
			<-left
			return muster.Send(ctx, g, message, 0, 5)
		}
		for want := 1; want <= 2; want++ {
			from, err := muster.RecvAny(ctx, g, message, 5)
			if err := expect("RecvAny", err, []int{from, message[0], message[large-1]}, want, want, want); err != nil {
				return err
			}
		}
		_, err := muster.RecvAny(ctx, g, message, 5)
		return refused(err, "lost rank")
	})
}

func TestRecvAnyLeavesAnEarlierRecvItsMessage(t *testing.T) {
	joined(t, meetingPoint(t), 2, func(ctx context.Context, g *muster.Group) error {
		for range 100 {
			var err error
			if got := make([]int, 3); g.Rank() == 1 {
				for i := range got {
					err = errors.Join(err, muster.Send(ctx, g, []int{i}, 0, 0))
				}
			} else {
				earlier := []*muster.Request{muster.StartRecv(ctx, g, got[:1], 1, 0), muster.StartRecv(ctx, g, got[1:2], 1, 0)}
				_, err = muster.RecvAny(ctx, g, got[2:], 0)
				err = expect("the receives", errors.Join(err, waitAll(earlier...)), got, 0, 1, 2)
			}
			if err := errors.Join(err, g.Barrier(ctx)); err != nil {
				return err
			}
		}
		return nil
	})
}
