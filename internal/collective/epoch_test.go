package collective

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/muster/muster/internal/collective/reduce"
)

func TestARankThatSkipsACallIsNamed(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, 4, n)
		// The first time there is no link yet. Each time, rank 3 either idles or goes on to the same call in the next task.
		for i, idles := range []bool{true, false, true} {
			task := uint64(10 * (i + 1))
			w.must(func(rank int, g *Group) error {
				g.endpoint.BeginEpoch(task)
				if rank != 3 {
					err := g.AllReduce(w.ctx, []byte{100}, reduce.Uint8, reduce.Sum)
					if err := expect(err, MovedOn, []int{3}, "rank 3"); err != nil {
						return err
					}
				}
				g.endpoint.EndEpoch()
				if idles {
					return nil
				}
				g.endpoint.BeginEpoch(task + 1)
				data := []byte{1}
				if err := g.AllReduce(w.ctx, data, reduce.Uint8, reduce.Sum); err != nil || data[0] != 4 {
					return fmt.Errorf("the next task got %v, %v", data, err)
				}
				return nil
			})
		}
	})
}

func TestAbortFailsOnlyItsTask(t *testing.T) {
	w, cause := newWorld(t, 2, sharedMemory), errors.New("rank 1 raised")
	e := w.endpoints[0]
	e.BeginEpoch(1)
	e.Abort(3, cause) // ahead of time
	time.AfterFunc(10*time.Millisecond, func() { e.Abort(1, cause) })
	if err := e.World().Barrier(w.ctx); expect(err, Aborted, nil, "rank 1 raised") != nil || !errors.Is(err, cause) {
		t.Fatal(err)
	}
	for task := uint64(2); task <= 4; task++ {
		w.must(func(rank int, g *Group) error {
			g.endpoint.BeginEpoch(task)
			if task != 3 {
				return g.Barrier(w.ctx)
			}
			return expect(g.Barrier(w.ctx), Aborted, nil, "rank 1 raised")
		})
	}
}

func TestACallLeftBehindEndsWithItsTask(t *testing.T) {
	w := newWorld(t, 2, sharedMemory)
	e, left := w.endpoints[0], make(chan error)
	go func() { left <- e.World().Barrier(w.ctx) }()
	for e.World().busy.Load() == 0 {
		time.Sleep(time.Millisecond)
	}
	w.must(func(_ int, g *Group) error {
		g.endpoint.BeginEpoch(1)
		return g.Barrier(w.ctx)
	})
	if err := expect(<-left, MovedOn, nil); err != nil {
		t.Fatal(err)
	}
}

// Ranks run a pool's tasks at their own pace. Every other task is sabotaged, and the rest must not notice.
func TestGroupsRecoverFromAnyFailedTask(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		const size, tasks = 4, 24
		w, r := newWorld(t, size, n), rand.New(rand.NewPCG(7, 7))
		hosts := w.hosts([]int{0, 1, 2, 3})
		var trials []trial
		var culprits, delays []int
		for range tasks {
			trials = append(trials, newTrial(r, r.IntN(len(verbs)), 100<<r.IntN(12), hosts))
			culprits, delays = append(culprits, r.IntN(size)), append(delays, r.IntN(3000))
		}
		w.must(func(rank int, g *Group) error {
			large := make([]byte, 3<<20)
			for task, tr := range trials {
				g.endpoint.BeginEpoch(uint64(2*task + 1))
				ctx, cancel := context.WithCancel(w.ctx)
				data := large
				if rank == culprits[task] {
					switch task % 3 {
					case 0:
						time.AfterFunc(time.Duration(delays[task])*time.Microsecond, cancel)
					case 1:
						data = large[1:]
					case 2:
						data = nil
					}
				}
				var err error
				for data != nil && err == nil {
					err = g.AllReduce(ctx, data, reduce.Uint8, reduce.Max)
				}
				cancel()
				g.endpoint.EndEpoch()
				if data != nil && task%3 == 2 {
					if err := expect(err, MovedOn, []int{culprits[task]}); err != nil {
						return err
					}
				}
				g.endpoint.BeginEpoch(uint64(2*task + 2))
				if err := tr.check(w.ctx, g); err != nil {
					return fmt.Errorf("after task %d: %w", task, err)
				}
			}
			return nil
		})
	})
}
