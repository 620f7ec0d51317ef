package collective

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/muster/muster/internal/collective/reduce"
)

// A trial is one operation with random arguments: what each rank runs, and what its buffer must then hold.
type trial struct {
	name string
	run  func(ctx context.Context, g *Group) ([]byte, error)
	want func(rank int) []byte
}

// noise gives random bytes. With a bit cleared, no float is NaN, whose bits would be left open.
func noise(r *rand.Rand, n int) []byte {
	pattern := make([]byte, min(n, 4099))
	for i := range pattern {
		pattern[i] = byte(r.Uint32()) &^ 0x40
	}
	// A prime period, so that a misplaced piece shows; an odd start, so that nothing depends on alignment.
	return append([]byte{0}, bytes.Repeat(pattern, n/4099+1)[:n]...)[1:]
}

// A placement is what the order of a reduction depends on.
type placement struct {
	hosts     []string
	maxMeshed int
}

// serially reduces in the promised order: within each host by rank or by subtree, then the hosts by their first ranks.
func serially(inputs [][]byte, p placement, t reduce.Type, op reduce.Op) []byte {
	var fold func(inputs [][]byte, fanOut int) []byte
	fold = func(inputs [][]byte, fanOut int) []byte {
		sofar := append([]byte{}, inputs[0]...)
		for subtree := range slices.Chunk(inputs[1:], max(1, pieces(len(inputs)-1, fanOut))) {
			reduce.Combine(t, op, sofar, sofar, fold(subtree, fanOut))
		}
		return sofar
	}
	byHost, fanOut := map[string][][]byte{}, len(inputs)
	for rank, host := range p.hosts {
		byHost[host] = append(byHost[host], inputs[rank])
		if len(byHost[host]) > p.maxMeshed {
			fanOut = min(maxChildren, p.maxMeshed)
		}
	}
	var partial [][]byte
	for leader, host := range p.hosts {
		if slices.Index(p.hosts, host) == leader {
			partial = append(partial, fold(byHost[host], fanOut))
		}
	}
	total := fold(partial, len(partial))
	if op == reduce.Average {
		reduce.Divide(t, total, len(inputs))
	}
	return total
}

func newTrial(r *rand.Rand, verb, maxBytes int, hosts placement) trial {
	n := len(hosts.hosts)
	t, op, root := reduce.Type(r.IntN(int(reduce.Float64)+1)), reduce.Op(r.IntN(int(reduce.Average)+1)), r.IntN(n)
	if r.IntN(2) == 0 {
		t, op = reduce.Float32, reduce.Sum // where the order matters most
	}
	if op == reduce.Average {
		t = reduce.Float16 + t%4 // these must equal the sum, divided; average_test.go has integers and overflows
	}
	size := (maxBytes/2 + r.IntN(maxBytes/2+1)) / t.Size() * t.Size()
	generate := func(bytes int) (inputs [][]byte) {
		for range n {
			inputs = append(inputs, noise(r, bytes))
		}
		return inputs
	}
	only := func(rank int, data []byte) []byte {
		if rank != root {
			return nil
		}
		return data
	}
	tr := trial{name: fmt.Sprintf("%s of %d bytes, %v, %v, root %d", verbs[verb], size, t, op, root)}
	inPlace := r.IntN(2) == 0
	switch verb {
	case barrier:
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) { return nil, g.Barrier(ctx) }
		tr.want = func(int) []byte { return nil }
	case broadcast:
		in := generate(size)
		want := slices.Clone(in[root])
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			return in[g.me], g.Broadcast(ctx, in[g.me], t, root)
		}
		tr.want = func(int) []byte { return want }
	case reduceToRoot:
		in := generate(size)
		want := slices.Clone(in)
		want[root] = serially(in, hosts, t, op)
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			data := slices.Clone(in[g.me])
			return data, g.Reduce(ctx, data, t, op, root)
		}
		tr.want = func(rank int) []byte { return want[rank] }
	case allReduce:
		in := generate(size)
		want := serially(in, hosts, t, op)
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			return in[g.me], g.AllReduce(ctx, in[g.me], t, op)
		}
		tr.want = func(int) []byte { return want }
	case allGather:
		in := generate(size)
		want := slices.Concat(in...)
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			dst, src := make([]byte, n*size), in[g.me]
			if inPlace {
				src = dst[:copy(dst, src)]
			}
			return dst, g.AllGather(ctx, dst, src, t)
		}
		tr.want = func(int) []byte { return want }
	case gather:
		in := generate(size)
		want := slices.Concat(in...)
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			var dst []byte
			if g.me == root {
				dst = make([]byte, n*size)
			}
			return dst, g.Gather(ctx, dst, in[g.me], t, root)
		}
		tr.want = func(rank int) []byte { return only(rank, want) }
	case scatter:
		in := generate(size)
		src := slices.Concat(in...)
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			dst := make([]byte, size)
			return dst, g.Scatter(ctx, dst, only(g.me, src), t, root)
		}
		tr.want = func(rank int) []byte { return in[rank] }
	case reduceScatter:
		in := generate(n * size)
		want := serially(in, hosts, t, op)
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			dst := make([]byte, size)
			if inPlace {
				dst = in[g.me][g.me*size:][:size]
			}
			return dst, g.ReduceScatter(ctx, dst, in[g.me], t, op)
		}
		tr.want = func(rank int) []byte { return want[rank*size:][:size] }
	case allToAll:
		even := r.IntN(3) == 0
		blocks := make([][][]byte, n) // from, to
		for from := range n {
			for range n {
				count := size / t.Size()
				if !even {
					count = r.IntN(3) * count / 2
				}
				blocks[from] = append(blocks[from], noise(r, count*t.Size()))
			}
		}
		tr.want = func(rank int) (want []byte) {
			for from := range n {
				want = append(want, blocks[from][rank]...)
			}
			return want
		}
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			var dstCounts, srcCounts []int
			total := 0
			for peer := range n {
				total += len(blocks[peer][g.me])
				if !even {
					dstCounts = append(dstCounts, len(blocks[peer][g.me])/t.Size())
					srcCounts = append(srcCounts, len(blocks[g.me][peer])/t.Size())
				}
			}
			dst := make([]byte, total)
			return dst, g.AllToAll(ctx, dst, slices.Concat(blocks[g.me]...), t, dstCounts, srcCounts)
		}
	case message:
		in, tag := generate(size), r.Int64()
		tr.run = func(ctx context.Context, g *Group) ([]byte, error) {
			if n == 1 {
				return in[0], nil
			}
			sent, dst := make(chan error), make([]byte, size)
			go func() { sent <- g.Send(ctx, in[g.me], t, (g.me+1)%n, tag) }()
			return dst, errors.Join(g.Recv(ctx, dst, t, (g.me+n-1)%n, tag), <-sent)
		}
		tr.want = func(rank int) []byte { return in[(rank+n-1)%n] }
	}
	return tr
}

func (tr trial) check(ctx context.Context, g *Group) error {
	got, err := tr.run(ctx, g)
	if err == nil && !bytes.Equal(got, tr.want(g.me)) {
		err = errors.New("wrong result")
	}
	if err != nil {
		return fmt.Errorf("%s, on rank %d of %v: %w", tr.name, g.me, g.ranks, err)
	}
	return nil
}

func (w *world) hosts(ranks []int) (p placement) {
	for _, rank := range ranks {
		config := w.endpoints[rank].config
		p = placement{append(p.hosts, config.Hosts[rank]), cmp.Or(config.maxMeshed, maxMeshed)}
	}
	return p
}

// checkAll runs the trials one after another with no pause, so that ranks get ahead of each other.
func checkAll(ctx context.Context, g *Group, trials []trial) error {
	for _, tr := range trials {
		if err := tr.check(ctx, g); err != nil {
			return err
		}
	}
	return nil
}

func randomTrials(r *rand.Rand, hosts placement, sizes ...int) (trials []trial) {
	for verb := range verbs {
		for _, size := range sizes {
			trials = append(trials, newTrial(r, verb, size, hosts))
		}
	}
	r.Shuffle(len(trials), func(i, j int) { trials[i], trials[j] = trials[j], trials[i] })
	return trials
}

func TestOperationsMatchASerialOracle(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		for size := 1; size <= 9; size++ {
			t.Run(fmt.Sprint(size), func(t *testing.T) {
				w := newWorld(t, size, n)
				r := rand.New(rand.NewPCG(uint64(size), uint64(len(n.name))))
				trials := randomTrials(r, w.hosts(w.endpoints[0].World().ranks), 0, 8, 30, 1000, 20_000)
				w.must(func(_ int, g *Group) error { return checkAll(w.ctx, g, trials) })
			})
		}
	})
}

func TestOperationsOfManyFrames(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		sizes := []int{2, 3, 4} // a broadcast passes shares on from 4
		if n.name == mixed.name || n.name == oneTree.name || n.name == trees.name {
			sizes = []int{3, 6}
		}
		for _, size := range sizes {
			w := newWorld(t, size, n)
			r := rand.New(rand.NewPCG(uint64(size), 1))
			for verb := range verbs {
				bytes := 4 << 20 / size
				if verb == broadcast || verb == reduceToRoot || verb == allReduce {
					bytes = 2*segment + 4096
				}
				tr := newTrial(r, verb, bytes, w.hosts(w.endpoints[0].World().ranks))
				w.must(func(_ int, g *Group) error { return tr.check(w.ctx, g) })
			}
		}
	})
}

func TestABroadcastThatGoesAroundTheCache(t *testing.T) {
	want := make([]byte, uncached+77)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	for size := 2; size <= 4; size++ {
		w := newWorld(t, size, sharedMemory)
		w.must(func(rank int, g *Group) error {
			data := make([]byte, rank+len(want))[rank:] // at several alignments
			if rank == 1 {
				copy(data, want)
			}
			if err := g.Broadcast(w.ctx, data, reduce.Uint8, 1); err != nil || bytes.Equal(data, want) {
				return err
			}
			return fmt.Errorf("rank %d of %d has other data than the root", rank, size)
		})
	}
}

func TestGroupsWorkAtOnceOverTheSameLinks(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, 5, n)
		r := rand.New(rand.NewPCG(5, 5))
		lists := [][]int{{0, 1, 2, 3, 4}, {0, 1, 2, 3, 4}, {4, 2, 0, 3}, {1, 0}, {3, 1, 2}}
		var trials [][]trial
		for _, ranks := range lists {
			trials = append(trials, randomTrials(r, w.hosts(ranks), 16, 3000, 1<<20/len(ranks)/len(ranks)))
		}
		w.must(func(rank int, _ *Group) (err error) {
			results, running := make(chan error), 0
			for i, ranks := range lists {
				if g, err := w.endpoints[rank].Group(fmt.Sprint(i), ranks); err == nil {
					running++
					go func() { results <- checkAll(w.ctx, g, trials[i]) }()
				}
			}
			for range running {
				err = errors.Join(err, <-results)
			}
			return err
		})
	})
}

func TestOneMachineWithTwoAddressesSharesMemory(t *testing.T) {
	w := newWorld(t, 4, network{"multihomed", func(c *Config) {
		place(c, "abba")
		c.namespace = ""
	}})
	trials := randomTrials(rand.New(rand.NewPCG(4, 4)), w.hosts([]int{0, 1, 2, 3}), 600_000)
	w.must(func(_ int, g *Group) error { return checkAll(w.ctx, g, trials) })
	if !w.endpoints[0].links[1].shared {
		t.Error("the link between the two addresses is not shared memory")
	}
}
