package collective

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/collective/reduce"
)

// countLinks counts both ends of each link, as each is a descriptor.
func (w *world) countLinks() (n int) {
	for _, e := range w.endpoints {
		for _, l := range e.links {
			if l != nil && l.chunk() > 0 {
				n++
			}
		}
	}
	return n
}

func TestTheLinksOfManyRanksGrowAsTheRanksDo(t *testing.T) {
	for _, hosts := range []string{strings.Repeat("a", 17), strings.Repeat("a", 40), strings.Repeat("ab", 20) + "c"} {
		size := len(hosts)
		w := newWorld(t, size, network{"many", func(c *Config) { place(c, hosts) }})
		r, p := rand.New(rand.NewPCG(uint64(size), 1)), w.hosts(w.endpoints[0].World().ranks)
		run := func(verbs ...int) {
			for _, verb := range verbs {
				tr := newTrial(r, verb, 40_000, p)
				w.must(func(_ int, g *Group) error { return tr.check(w.ctx, g) })
			}
		}
		run(barrier, allReduce, reduceScatter) // a link to the parent, and after a long wait one to the leader
		if got, most := w.countLinks(), 4*size; got > most {
			t.Errorf("%s: reductions opened %d descriptors, want at most %d", hosts, got, most)
		}
		run(allGather, broadcast, reduceToRoot, gather, scatter) // each may link one rank to all the others
		if got, most := w.countLinks(), 8*size; got > most {
			t.Errorf("%s: the other collectives opened %d descriptors, want at most %d", hosts, got, most)
		}
		for _, e := range w.endpoints {
			e.Close()
		}
	}
}

func TestATreeJoinsAllRanks(t *testing.T) {
	for size := 1; size <= 300; size++ {
		host := &fullMesh{}
		for rank := range size {
			host.links = append(host.links, &link{rank: rank})
		}
		parents := map[int]int{}
		for host.me = range size {
			tree := newTree(host, maxChildren)
			parent, claimed := parents[host.me]
			if claimed != (host.me > 0) || claimed != (tree.parent != nil) || claimed && tree.parent[0].rank != parent {
				t.Fatalf("rank %d of %d disagrees with its parent", host.me, size)
			}
			for i, child := range tree.children {
				if _, again := parents[child.rank]; again || child.rank <= host.me || i >= maxChildren {
					t.Fatalf("rank %d of %d has rank %d as child %d", host.me, size, child.rank, i)
				}
				parents[child.rank] = host.me
			}
		}
	}
}

func TestABroadcastOnlyReadsItsRootsData(t *testing.T) {
	const size, root = 7, 4
	zeros, err := unix.Mmap(-1, 0, 1<<16, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Munmap(zeros)
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, size, n)
		w.must(func(rank int, g *Group) error {
			data := bytes.Repeat([]byte{1}, len(zeros))
			if rank == root {
				data = zeros
			}
			err := g.Broadcast(w.ctx, data, reduce.Uint8, root)
			if err == nil && !slices.Equal(data, zeros) {
				return errors.New("wrong data")
			}
			return err
		})
	})
}
