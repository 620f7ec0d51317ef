package muster_test

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/muster/muster"
)

func TestMain(m *testing.M) {
	muster.Main()
	os.Setenv("GORACE", "atexit_sleep_ms=0") // else each process of a pool lingers for a second
	folder, _ := os.MkdirTemp("", "muster-state-")
	defer os.RemoveAll(folder)
	os.Setenv("MUSTER_DIR", folder)
	m.Run()
}

type nothing = struct{}

var notes []int // a worker's state

var (
	note = muster.Register("note", func(_ context.Context, _ *muster.Group, n int) ([]int, error) {
		notes = append(notes, n)
		return notes, nil
	})
	pid = muster.Register("pid", func(context.Context, *muster.Group, nothing) (int, error) { return os.Getpid(), nil })
	// misbehave does its deed on rank 1, while the others wait in a barrier.
	misbehave = muster.Register("misbehave", func(ctx context.Context, g *muster.Group, deed string) (nothing, error) {
		switch {
		case g.Rank() != 1:
			return nothing{}, g.Barrier(ctx)
		case deed == "panic":
			panic("out of range")
		case deed == "ramble": // more than a message may hold
			return nothing{}, errors.New(strings.Repeat("x", 17<<20) + "the end")
		case deed == "exit":
			os.Exit(3)
		case deed == "wait":
			<-ctx.Done()
		}
		return nothing{}, errors.New("no data")
	})
	flip = muster.Register("flip", func(_ context.Context, g *muster.Group, data []byte) ([]byte, error) {
		data[len(data)-1] = byte(g.Rank())
		return data, nil
	})
	describe = muster.Register("describe", func(_ context.Context, _ *muster.Group, key *string) (map[string]string, error) {
		dir, err := os.Getwd()
		clean, mpi := muster.SplitMPIEnv()
		seen := map[string]string{"dir": dir, "clean": strings.Join(clean, " "), "mpi": strings.Join(mpi, " ")}
		if key != nil {
			seen["value"] = os.Getenv(*key)
		}
		return seen, err
	})
	unsendable = muster.Register("unsendable", func(context.Context, *muster.Group, any) (func(), error) { return func() {}, nil })
	countUp    = muster.RegisterStream("count up", func(_ context.Context, _ *muster.Group, to int, yield func(int) error) error {
		for i := range to {
			if err := yield(i); err != nil {
				return err
			}
			notes = append(notes, i)
		}
		return nil
	})
)

func startPool(t testing.TB, size int, options ...muster.PoolOption) (context.Context, *muster.Pool) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	pool, err := muster.NewPool(ctx, size, options...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(pool.Abort)
	return ctx, pool
}

func TestTasksRunInOneOrderAndKeepState(t *testing.T) {
	ctx, pool := startPool(t, 3)
	var submitters sync.WaitGroup
	for s := range 4 {
		submitters.Go(func() {
			for i := range 25 {
				note.Submit(ctx, pool, 100*s+i)
			}
		})
	}
	submitters.Wait()
	orders, err := note.Scatter(ctx, pool, []int{-1, -2, -3})
	if err != nil {
		t.Fatal(err)
	}
	for rank, order := range orders {
		if want := append(slices.Clone(orders[0][:100]), -1-rank); !slices.Equal(order, want) {
			t.Errorf("rank %d ran %v, want %v", rank, order, want)
		}
	}
	if some, err := note.Call(ctx, pool.On(2, 0), 7); err != nil || len(some) != 2 || some[1][100] != -3 {
		t.Errorf("on ranks 0 and 2: %v, %v", some, err)
	}
	for _, ranks := range [][]int{{3}, {-1}, {}} {
		if _, err := note.Call(ctx, pool.On(ranks...), 7); err == nil {
			t.Errorf("ranks %v of 3 took a task", ranks)
		}
	}
}

func TestErrorsAndPanicsLeaveThePoolIntact(t *testing.T) {
	ctx, pool := startPool(t, 3)
	for deed, says := range map[string]string{"fail": "no data", "panic": "pool_test.go", "ramble": "xthe end"} {
		_, err := misbehave.Call(ctx, pool, deed)
		if failure, ok := errors.AsType[*muster.TaskError](err); !ok || failure.Rank != 1 || !strings.Contains(failure.Message, says) {
			t.Errorf("%s: %v", deed, err)
		}
	}
	for arg, says := range map[any]string{make(chan int): "encoding the argument", 1: "encoding the result"} {
		if _, err := unsendable.Call(ctx, pool, arg); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("want an error in %s, got %v", says, err)
		}
	}
	if got, err := note.Call(ctx, pool, 1); err != nil || len(got) != 3 {
		t.Errorf("afterwards: %v, %v", got, err)
	}
}

func TestAContextEndsItsTask(t *testing.T) {
	ctx, pool := startPool(t, 2)
	first, cancel := context.WithCancel(ctx)
	running := misbehave.Submit(first, pool.On(1), "wait")
	short, cancelShort := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancelShort()
	_, err := note.Call(short, pool.On(1), 1)
	if timeout, ok := errors.AsType[*muster.TimeoutError](err); !errors.Is(err, context.DeadlineExceeded) || ok && !slices.Equal(timeout.Ranks, []int{1}) {
		t.Errorf("a task behind an endless one: %v", err)
	}
	select {
	case <-running.Done():
		t.Error("the endless one is done")
	default:
	}
	cancel()
	select {
	case <-running.Done():
	case <-ctx.Done():
		t.Fatal("the endless one is not done, though cancelled")
	}
	if _, err := running.Wait(); !errors.Is(err, context.Canceled) {
		t.Errorf("the endless one: %v", err)
	}
	if got, err := note.Call(ctx, pool, 2); err != nil || !slices.Equal(got[1], []int{2}) {
		t.Errorf("the task that timed out in the queue has run: %v, %v", got, err)
	}
}

func TestADeadWorkerBreaksThePoolUntilRestart(t *testing.T) {
	ctx, pool := startPool(t, 2)
	for range 2 {
		_, err := misbehave.Call(ctx, pool, "exit")
		if died, ok := errors.AsType[*muster.RankDiedError](err); !ok || died.Rank != 1 || died.ExitCode != 3 {
			t.Errorf("got %v", err)
		}
	}
	if err := pool.Restart(ctx); err != nil {
		t.Fatal(err)
	}
	if _, err := pid.Call(ctx, pool, nothing{}); err != nil {
		t.Error(err)
	}
}

var meet = muster.Register("meet", func(ctx context.Context, g *muster.Group, _ nothing) (int, error) {
	notes = append(notes, 0)
	return len(notes), g.Barrier(ctx)
})

func TestRepairReplacesOnlyTheDeadWorker(t *testing.T) {
	ctx, pool := startPool(t, 3)
	for round := 1; round <= 3; round++ {
		if got, err := meet.Call(ctx, pool, nothing{}); !slices.Equal(got, []int{round, 1, round}) {
			t.Fatalf("in round %d, got %v, %v", round, got, err)
		}
		if _, err := misbehave.Call(ctx, pool, "exit"); err == nil {
			t.Fatal("the task succeeded")
		}
		if _, err := pid.Call(ctx, pool.On(0, 2), nothing{}); err != nil {
			t.Fatal(err)
		}
		if replaced, err := pool.Repair(ctx); !slices.Equal(replaced, []int{1}) {
			t.Fatalf("replaced %v, %v", replaced, err)
		}
	}
}

func TestLargeArgumentsAreEachWorkersOwn(t *testing.T) {
	ctx, pool := startPool(t, 2)
	data := bytes.Repeat([]byte("muster"), 1<<20)
	results, err := flip.Call(ctx, pool, data)
	if err != nil {
		t.Fatal(err)
	}
	for rank, got := range results {
		if !bytes.Equal(got, append(data[:len(data)-1:len(data)-1], byte(rank))) {
			t.Errorf("rank %d sent back other bytes", rank)
		}
	}
}

func TestWorkersGetTheFolderAndVariables(t *testing.T) {
	ctx, pool := startPool(t, 1, muster.WithEnv("COLOUR=teal"))
	dir := t.TempDir()
	t.Chdir(dir)
	for key, want := range map[*string]string{new("COLOUR"): "teal", nil: ""} {
		got, err := describe.Call(ctx, pool, key)
		if err != nil {
			t.Fatal(err)
		}
		if seen := got[0]; seen["value"] != want || seen["dir"] != dir || !strings.Contains(seen["mpi"], "PMI_RANK=0") || !strings.Contains(seen["clean"], "COLOUR=teal") {
			t.Errorf("the worker saw %v", seen)
		}
	}
}

func TestWithEnvRefusesWhatIsNoVariable(t *testing.T) {
	for _, variable := range []string{"", "COLOUR", "=teal", "COLOUR=\x00"} {
		_, err := muster.NewPool(t.Context(), 1, muster.WithEnv(variable))
		if err := refused(err, "is not KEY=VALUE"); err != nil {
			t.Errorf("%q: %v", variable, err)
		}
	}
}

func TestStreams(t *testing.T) {
	ctx, pool := startPool(t, 2)
	var got [2][]int
	for item, err := range countUp.Stream(ctx, pool, 3) {
		if err != nil {
			t.Fatal(err)
		}
		got[item.Rank] = append(got[item.Rank], item.Value)
	}
	if want := []int{0, 1, 2}; !slices.Equal(got[0], want) || !slices.Equal(got[1], want) {
		t.Errorf("got %v", got)
	}
	for item := range countUp.Stream(ctx, pool.On(0), 1<<40) {
		if item.Value == 4 {
			break
		}
	}
	if made, err := note.Call(ctx, pool, 0); err != nil || len(made[0]) > 3+5+1 {
		t.Errorf("the stream ran ahead of its reader: %v, %v", made, err)
	}
}

func TestStreamsMayBeReadInAnyOrderWithCallsInBetween(t *testing.T) {
	ctx, pool := startPool(t, 2)
	var streams []func() (muster.Item[int], error, bool)
	for range 3 {
		next, stop := iter.Pull2(countUp.Stream(ctx, pool, 300))
		defer stop()
		if _, err, _ := next(); err != nil {
			t.Fatal(err)
		}
		streams = append(streams, next)
	}
	if _, err := pid.Call(ctx, pool, nothing{}); err != nil {
		t.Fatal(err)
	}
	for i, next := range slices.Backward(streams) {
		count := 1
		for _, err, ok := next(); ok && err == nil; _, err, ok = next() {
			count++
		}
		if count != 600 {
			t.Errorf("stream %d gave %d items", i, count)
		}
	}
}

func TestACallBehindAFullStreamFailsAndNamesIt(t *testing.T) {
	ctx, pool := startPool(t, 2)
	guest, err := muster.Attach(ctx, "")
	if err != nil {
		t.Fatal(err)
	}
	defer guest.Close()
	read := 0
	for item, err := range countUp.Stream(ctx, pool.On(0), 1<<40) {
		if err != nil || item.Value != read {
			t.Fatalf("item %d: %v, %v", read, item, err)
		}
		if read == 0 {
			if _, err := pid.Call(ctx, pool.On(1), nothing{}); err != nil {
				t.Errorf("on another rank: %v", err)
			}
			for _, driver := range []*muster.Pool{guest, pool} {
				_, err := pid.Call(ctx, driver, nothing{})
				if err := refused(err, "task pid waits behind the stream count up"); err != nil {
					t.Error(err)
				}
			}
		}
		read++
		if read == 2000 {
			break
		}
	}
	if _, err := pid.Call(ctx, pool, nothing{}); err != nil {
		t.Errorf("afterwards: %v", err)
	}
}

func TestContextsThatEndWhileArgumentsAreSentHarmNoOtherCall(t *testing.T) {
	ctx, pool := startPool(t, 2)
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		data := bytes.Repeat([]byte{7}, 1+random.IntN(1<<20))
		short, cancel := context.WithTimeout(ctx, time.Duration(random.IntN(500))*time.Microsecond)
		flip.Scatter(short, pool, [][]byte{data, data})
		cancel()
		got, err := flip.Call(ctx, pool, data)
		if err != nil || !bytes.Equal(got[1], append(data[1:len(data):len(data)], 1)) {
			t.Fatalf("a call with %d bytes got others, or %v", len(data), err)
		}
	}
}

func TestDescriptorsLimitNeitherTasksNorResults(t *testing.T) {
	var limit syscall.Rlimit
	syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
	ctx, pool := startPool(t, 1)
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
	syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 100, Max: limit.Max})

	data := bytes.Repeat([]byte{7}, 300_000)
	var futures []*muster.Future[[]byte]
	for range 200 {
		futures = append(futures, flip.Submit(ctx, pool, data))
	}
	<-futures[len(futures)-1].Done()
	for _, future := range futures {
		if got, err := future.Wait(); err != nil || !bytes.Equal(got[0], append(data[1:len(data):len(data)], 0)) {
			t.Fatalf("a result has other bytes, or %v", err)
		}
	}
}

var wander = muster.Register("wander", func(context.Context, *muster.Group, nothing) (string, error) {
	defer os.Chdir("/")
	return os.Getwd()
})

func TestATasksFolderEndsWithIt(t *testing.T) {
	start, _ := os.Getwd()
	ctx, pool := startPool(t, 1)
	dir := t.TempDir()
	t.Chdir(dir)
	for _, want := range []string{dir, dir, start} {
		if want == start {
			os.Remove(dir) // as on a machine that lacks it
		}
		if got, err := wander.Call(ctx, pool, nothing{}); err != nil || got[0] != want {
			t.Errorf("the task ran in %v, not in %s: %v", got, want, err)
		}
	}
}

func TestAttachDetachAndClose(t *testing.T) {
	ctx, pool := startPool(t, 2)
	guest, err := muster.Attach(ctx, "")
	if err != nil {
		t.Fatal(err)
	}
	note.Submit(ctx, guest, 1)
	guest.Close()
	queued, pids := note.Submit(ctx, pool, 2), pid.Submit(ctx, pool, nothing{})
	pool.Close()
	pool.Close()
	if got, err := queued.Wait(); err != nil || !slices.Equal(got[1], []int{1, 2}) {
		t.Errorf("a task queued before Close: %v, %v", got, err)
	}
	if workers, err := pids.Wait(); err != nil || syscall.Kill(workers[0], 0) == nil {
		t.Errorf("workers %v outlive Close, or %v", workers, err)
	}
	if _, err := note.Call(ctx, pool, 3); !errors.Is(err, muster.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
	if err := guest.Restart(ctx); !errors.Is(err, muster.ErrClosed) {
		t.Errorf("a restart after Close: %v", err)
	}
}

// starve enters a barrier, on rank 1 with no descriptors to spare if so told.
var starve = muster.Register("starve", func(ctx context.Context, g *muster.Group, starved bool) (nothing, error) {
	if starved && g.Rank() == 1 {
		var limit syscall.Rlimit
		syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
		defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
		syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max})
	}
	return nothing{}, g.Barrier(ctx)
})

func TestAWorkerThatOnceCouldNotListenTriesAgain(t *testing.T) {
	ctx, pool := startPool(t, 2)
	if _, err := starve.Call(ctx, pool, true); err == nil || !strings.Contains(err.Error(), "too many open files") {
		t.Fatal(err)
	}
	if _, err := starve.Call(ctx, pool, false); err != nil {
		t.Fatal(err)
	}
}
