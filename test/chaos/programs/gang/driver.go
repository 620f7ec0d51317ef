package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster"
)

type order struct {
	Task string
	Meet bool
}

type result struct {
	Attempt string
	Step    int
}

// The drivers' pauses differ, so that one is often idle while the other acts.
var pauses = map[string]time.Duration{"d0": 150 * time.Millisecond, "d1": 350 * time.Millisecond}

var steps = map[string]int{} // by attempt

var work = muster.Register("work", func(ctx context.Context, g *muster.Group, o order) (_ result, err error) {
	step := steps[attempt()]
	steps[attempt()]++
	note("task", rank, attempt(), o.Task)
	takeStep(step)
	if o.Meet {
		_, err = sum(ctx, g, step, false)
	}
	return result{attempt(), step}, err
})

// drive sends rounds of numbered tasks, and restarts or repairs the pool when it breaks.
func drive(me, job, role string) {
	ctx := context.Background()
	var pool *muster.Pool
	persist := func(action func() error) {
		for range 3 {
			err := action()
			if err == nil {
				return
			}
			note("error", me, 0, err)
		}
		os.Exit(3)
	}
	restart := func() error {
		note("restart", me, 0, "")
		return pool.Restart(ctx)
	}
	mend := restart
	if inPlace {
		mend = func() error {
			note("repair", me, 0, "")
			_, err := pool.Repair(ctx)
			return err
		}
	}
	persist(func() (err error) {
		if job == "" {
			pool, err = muster.NewPool(ctx, 0)
		} else {
			pool, err = muster.Attach(ctx, job, muster.WithRole(role))
		}
		return err
	})
	for number := 0; !finishing(); number++ {
		if me == "d0" && strconv.Itoa(number) == os.Getenv("CHAOS_RESTART_AT") {
			persist(restart)
		}
		if err := round(ctx, pool, me, number); err != nil {
			note("error", me, 0, err)
			if _, died := errors.AsType[*muster.RankDiedError](err); died || !strings.Contains(err.Error(), "restarted") {
				persist(mend)
			}
		}
		pace(number, 3, pauses[me])
	}
	note("done", me, 0, "")
	time.Sleep(lastMoments)
	pool.Close()
}

func round(ctx context.Context, pool *muster.Pool, me string, number int) error {
	var futures [2]*muster.Future[result]
	name := func(i int) string { return fmt.Sprintf("%s.%d", me, len(futures)*number+i) }
	for i := range futures {
		futures[i] = work.Submit(ctx, pool, order{name(i), i == 1})
	}
	for i, future := range futures {
		results, err := future.Wait()
		if err != nil {
			return err
		}
		text := name(i)
		for _, r := range results {
			text += fmt.Sprint(" ", r.Step)
		}
		note("result", me, results[0].Attempt, text)
	}
	return nil
}
