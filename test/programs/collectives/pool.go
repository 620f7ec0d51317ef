package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/muster/muster"
)

var everything = muster.Register("everything", func(ctx context.Context, g *muster.Group, n int) (int, error) {
	return os.Getpid(), checkOperations(ctx, g, n)
})

// mishap has rank 1 do something other than the large reduction that the rest begin.
var mishap = muster.RegisterStream("mishap", func(ctx context.Context, g *muster.Group, kind string, yield func(int) error) error {
	if g.Rank() != 1 {
		return muster.AllReduce(ctx, g, make([]float32, 1<<20), muster.Sum)
	}
	switch kind {
	case "fails":
		return errors.New("no data")
	case "panics":
		panic("no data")
	case "differs":
		return g.Barrier(ctx)
	case "stalls":
		if err := yield(0); err != nil {
			return err
		}
		<-ctx.Done()
	case "dies":
		os.Exit(7)
	}
	return nil
})

// drive prints the error of each of several mishaps, and checks that the groups work after it. The first comes before
// there are any links.
func drive(ctx context.Context, kind string) error {
	pool, err := muster.NewPool(ctx, 3)
	if err != nil {
		return err
	}
	defer pool.Close()
	pids := map[int]bool{}
	for range 3 {
		task, cancel := context.WithCancel(ctx)
		for _, err := range mishap.Stream(task, pool, kind) {
			cancel()
			if err != nil {
				fmt.Printf("%T %.200q\n", err, err)
			}
		}
		cancel()
		if kind == "dies" {
			if err := pool.Restart(ctx); err != nil {
				return err
			}
		}
		workers, err := everything.Call(ctx, pool, 50_000)
		if err != nil {
			return err
		}
		for _, pid := range workers {
			pids[pid] = true
		}
	}
	fmt.Println(len(pids), "workers")
	return nil
}
