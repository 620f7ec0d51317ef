//go:build mpi

// Command paired times muster's collectives and an MPI library's in the same processes, on the same float32 buffers, in
// alternating batches. bench/collectives.py builds it for each library and starts it with that library's launcher.
//
// Each argument is a case, as in allreduce:1024, whose size is that of a rank's largest buffer. For each round it prints
// the case and the seconds of one call: muster's, MPI's and, if asked for, the floor's.
package main

// #cgo LDFLAGS: -lmpi
// #include "peers.h"
import "C"

import (
	"context"
	"flag"
	"fmt"
	"log"
	"runtime"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/muster/muster"
)

const batchSeconds = 0.005

var (
	rounds    = flag.Int("rounds", 9, "batches of each contender")
	withFloor = flag.Bool("floor", false, "time the floor too, which needs a CPU for each rank")
	fresh     = flag.Bool("fresh", false, "write the input before each call, and count that in its time")
)

// MPI is called from the thread that started it.
func init() { runtime.LockOSThread() }

func main() {
	flag.Parse()
	// With no idle P, Go's monitor thread would interrupt every batch in order to take the P from the call into C.
	runtime.GOMAXPROCS(2)
	C.start_mpi()
	world, err := muster.Init(context.Background())
	must(err)
	for _, name := range flag.Args() {
		operation, size, _ := strings.Cut(name, ":")
		bytes, err := strconv.Atoi(size)
		must(err)
		newCase(world, operation, bytes/4).compare(name)
		runtime.GC()
	}
	world.Close()
	C.stop_mpi()
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

type benchmarkCase struct {
	world     *muster.Group
	operation C.enum_operation
	dst, src  []float32 // the same, if the operation works in place
	call      func() error
	want      func(i int) float32
}

// value is small and whole, so that sums are exact in any order.
func value(rank, i int) float32 { return float32(rank + i%251) }

func newCase(g *muster.Group, operation string, count int) *benchmarkCase {
	ctx, n, me := context.Background(), g.Size(), g.Rank()
	block := count / n
	sum := func(i int) float32 { return float32(n)*value(0, i) + float32(n*(n-1)/2) }
	c := &benchmarkCase{world: g, src: make([]float32, n*block)}
	c.dst = c.src
	switch operation {
	case "barrier":
		c.operation = C.BARRIER
		c.call = func() error { return g.Barrier(ctx) }
	case "allreduce":
		c.operation, c.want = C.ALLREDUCE, sum
		c.call = func() error { return muster.AllReduce(ctx, g, c.dst, muster.Sum) }
	case "average":
		c.operation, c.want = C.AVERAGE, func(i int) float32 { return sum(i) / float32(n) }
		c.call = func() error { return muster.AllReduce(ctx, g, c.dst, muster.Average) }
	case "broadcast":
		c.operation, c.want = C.BROADCAST, func(i int) float32 { return value(0, i) }
		c.call = func() error { return muster.Broadcast(ctx, g, c.dst, 0) }
	case "allgather":
		c.src = make([]float32, block)
		c.operation, c.want = C.ALLGATHER, func(i int) float32 { return value(i/block, i%block) }
		c.call = func() error { return muster.AllGather(ctx, g, c.dst, c.src) }
	case "reducescatter":
		c.dst = make([]float32, block)
		c.operation, c.want = C.REDUCESCATTER, func(i int) float32 { return sum(me*block + i) }
		c.call = func() error { return muster.ReduceScatter(ctx, g, c.dst, c.src, muster.Sum) }
	case "alltoall":
		c.dst = make([]float32, n*block)
		c.operation, c.want = C.ALLTOALL, func(i int) float32 { return value(i/block, me*block+i%block) }
		c.call = func() error { return muster.AllToAll(ctx, g, c.dst, c.src) }
	default:
		log.Fatalf("there is no operation %q", operation)
	}
	return c
}

// A contender makes so many calls.
type contender func(calls int)

func (c *benchmarkCase) muster(calls int) {
	for range calls {
		must(c.call())
	}
}

func (c *benchmarkCase) mpi(calls int) {
	C.run_mpi(c.operation, floats(c.dst), C.size_t(len(c.dst)), floats(c.src), C.size_t(len(c.src)), C.long(calls))
}

// rewriting writes the input before each call, as a program does that has just computed it. Left alone, it stays in
// the cache of a peer that reads it where it lies. The call into C adds about 50 ns to each of MPI's.
func (c *benchmarkCase) rewriting(run contender) contender {
	return func(calls int) {
		for range calls {
			clear(c.input())
			run(1)
		}
	}
}

// input is what this rank contributes.
func (c *benchmarkCase) input() []float32 {
	if c.operation == C.BROADCAST && c.world.Rank() != 0 {
		return nil
	}
	return c.src
}

func (c *benchmarkCase) floor() contender {
	count := len(c.dst)
	if c.operation == C.BROADCAST && c.world.Rank() == 0 {
		count = 0
	}
	source := make([]float32, count)
	for i := range source {
		source[i] = 1 // or all its pages would be the kernel's one page of zeros
	}
	return func(calls int) { C.run_floor(floats(c.dst), floats(source), C.size_t(count), C.long(calls)) }
}

func floats(values []float32) *C.float { return (*C.float)(unsafe.SliceData(values)) }

func (c *benchmarkCase) compare(name string) {
	contenders := []contender{c.muster, c.mpi}
	for i, each := range contenders {
		c.check(name, each)
		if *fresh {
			contenders[i] = c.rewriting(each)
		}
	}
	if *withFloor {
		contenders = append(contenders, c.floor())
	}
	calls := make([]int, len(contenders))
	for i, each := range contenders {
		calls[i] = each.callsInBatch()
	}
	var report strings.Builder
	for round := range *rounds {
		seconds := make([]any, len(contenders))
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			seconds[i] = contenders[i].time(calls[i]) / float64(calls[i])
		}
		fmt.Fprint(&report, name, " ", fmt.Sprintln(seconds...))
	}
	if c.world.Rank() == 0 {
		fmt.Print(report.String())
	}
}

// check makes one call from known values.
func (c *benchmarkCase) check(name string, run contender) {
	rank := c.world.Rank()
	clear(c.dst)
	for i := range c.src {
		c.src[i] = value(rank, i)
	}
	run(1)
	for i, got := range c.dst {
		if got != c.want(i) {
			log.Fatalf("%s: element %d on rank %d is %v, not %v", name, i, rank, got, c.want(i))
		}
	}
}

// callsInBatch also warms up.
func (run contender) callsInBatch() int {
	run(1)
	for calls := 1; ; calls *= 2 {
		if seconds := run.time(calls); seconds > batchSeconds/2 {
			return max(1, int(float64(calls)*batchSeconds/seconds))
		}
	}
}

// time returns the slowest rank's seconds.
func (run contender) time(calls int) float64 {
	C.slowest(0) // so that the ranks start together
	start := time.Now()
	run(calls)
	return float64(C.slowest(C.double(time.Since(start).Seconds())))
}
