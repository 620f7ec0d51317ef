// Package timing measures collectives on float32 data, for `muster bench`.
package timing

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/reduce"
)

const (
	batches   = 7
	batchTime = 10 * time.Millisecond
)

// Operations lists what Measure takes.
func Operations() []string {
	return []string{"allreduce", "reduce", "broadcast", "allgather", "gather", "scatter", "reducescatter", "alltoall"}
}

// Measure returns the microseconds that one call takes: the median over batches of the slowest rank's mean. bytes is
// the size of a rank's largest buffer, rounded down to what the operation can divide; 0 measures the barrier. The result
// of the call is checked after every batch. Every rank of g must make the same call, and gets the same figure.
func Measure(ctx context.Context, g *collective.Group, operation string, bytes int) (float64, error) {
	w, err := newWork(ctx, g, operation, bytes)
	if err != nil {
		return 0, err
	}
	// Finding the number of calls for a batch also warms up.
	calls := 1
	var means []float64
	for len(means) < batches {
		elapsed, err := w.batch(ctx, g, calls)
		if err != nil {
			return 0, err
		}
		if means == nil && elapsed < batchTime {
			calls *= 2
			continue
		}
		means = append(means, elapsed.Seconds()*1e6/float64(calls))
		if err := w.check(g.Rank()); err != nil {
			return 0, fmt.Errorf("%s of %d bytes: %w", operation, bytes, err)
		}
	}
	slices.Sort(means)
	return means[batches/2], nil
}

type work struct {
	call          func() error
	input, output []float32
	want          func(i int) float32
}

// value is small and whole, so that sums are exact in any order.
func value(rank, i int) float32 { return float32(rank + i%251) }

func newWork(ctx context.Context, g *collective.Group, operation string, bytes int) (*work, error) {
	switch {
	case !slices.Contains(Operations(), operation):
		return nil, fmt.Errorf("unknown operation %q: choose from %s", operation, strings.Join(Operations(), ", "))
	case bytes < 0:
		return nil, fmt.Errorf("a size cannot be negative: %d", bytes)
	case bytes == 0:
		return &work{call: func() error { return g.Barrier(ctx) }}, nil
	}
	const t, root = reduce.Float32, 0
	n, me, count := g.Size(), g.Rank(), bytes/4
	block := count / n
	sum := func(i int) float32 { return float32(n)*value(0, i) + float32(n*(n-1)/2) }
	w := new(work)
	var dst, src []byte
	inputs, outputs := n*block, n*block
	switch operation {
	case "allreduce":
		inputs, outputs, w.want = count, -1, sum
		w.call = func() error { return g.AllReduce(ctx, src, t, reduce.Sum) }
	case "reduce":
		inputs, outputs, w.want = count, -1, sum
		w.call = func() error { return g.Reduce(ctx, src, t, reduce.Sum, root) }
		if me != root {
			w.want = func(i int) float32 { return value(me, i) }
		}
	case "broadcast":
		inputs, outputs, w.want = count, -1, func(i int) float32 { return value(root, i) }
		w.call = func() error { return g.Broadcast(ctx, src, t, root) }
	case "allgather":
		inputs, w.want = block, func(i int) float32 { return value(i/block, i%block) }
		w.call = func() error { return g.AllGather(ctx, dst, src, t) }
	case "gather":
		inputs, w.want = block, func(i int) float32 { return value(i/block, i%block) }
		w.call = func() error { return g.Gather(ctx, dst, src, t, root) }
		if me != root {
			outputs = 0
		}
	case "scatter":
		outputs, w.want = block, func(i int) float32 { return value(root, me*block+i) }
		w.call = func() error { return g.Scatter(ctx, dst, src, t, root) }
	case "reducescatter":
		outputs, w.want = block, func(i int) float32 { return sum(me*block + i) }
		w.call = func() error { return g.ReduceScatter(ctx, dst, src, t, reduce.Sum) }
	case "alltoall":
		w.want = func(i int) float32 { return value(i/block, me*block+i%block) }
		w.call = func() error { return g.AllToAll(ctx, dst, src, t, nil, nil) }
	}
	w.input = make([]float32, inputs)
	w.output = w.input
	if outputs >= 0 { // else in place
		w.output = make([]float32, outputs)
	}
	dst, src = asBytes(w.output), asBytes(w.input)
	w.fill(me)
	return w, nil
}

func (w *work) fill(rank int) {
	clear(w.output)
	for i := range w.input {
		w.input[i] = value(rank, i)
	}
}

// batch returns the slowest rank's time.
func (w *work) batch(ctx context.Context, g *collective.Group, calls int) (time.Duration, error) {
	if err := g.Barrier(ctx); err != nil {
		return 0, err
	}
	start := time.Now()
	for range calls {
		if err := w.call(); err != nil {
			return 0, err
		}
	}
	elapsed := []time.Duration{time.Since(start)}
	err := g.AllReduce(ctx, asBytes(elapsed), reduce.Int64, reduce.Max)
	return elapsed[0], err
}

// check makes the call once more from known values, since repeated sums in place overflow.
func (w *work) check(rank int) error {
	w.fill(rank)
	if err := w.call(); err != nil {
		return err
	}
	for i, got := range w.output {
		if want := w.want(i); got != want {
			return fmt.Errorf("element %d on rank %d is %v, not %v", i, rank, got, want)
		}
	}
	return nil
}

func asBytes[T float32 | time.Duration](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(T(0))))
}
