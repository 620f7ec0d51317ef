package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/muster/muster"
)

func runRank() {
	stubborn, terms := os.Getenv("CHAOS_STUBBORN") != "", make(chan os.Signal, 1)
	signal.Notify(terms, syscall.SIGTERM)
	go func() {
		<-terms
		note("term", rank, attempt(), "")
		if !stubborn {
			os.Exit(143)
		}
	}()
	if err := join(context.Background()); err != nil {
		note("error", rank, attempt(), err)
		fmt.Fprintln(os.Stderr, err)
		if stubborn {
			time.Sleep(5 * time.Second)
		}
		os.Exit(1)
	}
	note("done", rank, attempt(), "")
	number, _ := strconv.Atoi(rank)
	time.Sleep(time.Duration(number%3) * lastMoments)
}

func join(ctx context.Context) error {
	if inPlace {
		return muster.Recoverable(ctx, func(ctx context.Context, world *muster.Group) error {
			err := reduceUntilFinished(ctx, world)
			if err != nil {
				note("error", rank, attempt(), err)
			}
			return err
		})
	}
	world, err := muster.Init(ctx)
	if err != nil {
		return err
	}
	return reduceUntilFinished(ctx, world)
}

func reduceUntilFinished(ctx context.Context, world *muster.Group) error {
	for step := 0; ; step++ {
		takeStep(step)
		if finished, err := sum(ctx, world, step, finishing()); err != nil {
			return err
		} else if finished {
			return world.Close()
		}
		pace(step, 8, 200*time.Millisecond)
	}
}

// sum checks an AllReduce, which is large at every other step, and reports whether any rank has voted.
func sum(ctx context.Context, g *muster.Group, step int, vote bool) (bool, error) {
	data := slices.Repeat([]int32{int32(g.Rank() + step)}, 2+step%2*40_000)
	data[0] = 0
	if vote {
		data[0] = 1
	}
	if err := muster.AllReduce(ctx, g, data, muster.Sum); err != nil {
		return false, err
	}
	want := int32(g.Size()*(g.Size()-1)/2 + g.Size()*step)
	if i := slices.IndexFunc(data[1:], func(x int32) bool { return x != want }); i >= 0 {
		note("wrong", rank, attempt(), fmt.Sprint("the sum is ", data[1+i], ", not ", want))
	}
	return data[0] > 0, nil
}
