package collective

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/muster/muster/internal/collective/reduce"
)

// folderStore lets processes meet.
type folderStore string

func (s folderStore) Set(_ context.Context, key string, value []byte) error {
	path := filepath.Join(string(s), url.PathEscape(key))
	if err := os.WriteFile(path+".new", value, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func (s folderStore) Get(ctx context.Context, key string) ([]byte, error) {
	for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		if value, err := os.ReadFile(filepath.Join(string(s), url.PathEscape(key))); err == nil {
			return value, nil
		}
	}
	return nil, ctx.Err()
}

const childRank, childWorld, childBytes = 3, 4, 1 << 20

// TestChild is the last rank of the worlds below, in a process of its own.
func TestChild(t *testing.T) {
	folder := os.Getenv("COLLECTIVE_TEST_STORE")
	if folder == "" {
		t.Skip("other tests run this one")
	}
	onEachNetwork(t, func(t *testing.T, n network) {
		w := planWorld(t, childWorld, n)
		w.config.Store = folderStore(folder)
		g, data := w.open(childRank).World(), make([]byte, childBytes)
		for g.AllReduce(w.ctx, data, reduce.Int32, reduce.Sum) == nil {
		}
	})
}

// withChild has every rank reduce without end, and calls disturb once they are well under way.
func withChild(t *testing.T, n network, ctx context.Context, disturb func(*os.Process), check func(error) error) {
	w, folder := planWorld(t, childWorld, n), t.TempDir()
	w.config.Store = folderStore(folder)
	child := exec.Command(os.Args[0], fmt.Sprintf("-test.run=^TestChild$/^%s$", n.name))
	child.Env = append(os.Environ(), "COLLECTIVE_TEST_STORE="+folder)
	if err := child.Start(); err != nil {
		t.Skip("cannot run this binary again, as under an emulator:", err)
	}
	defer func() {
		_ = child.Process.Kill()
		_ = child.Wait()
	}()
	for rank := range childRank {
		w.open(rank)
	}
	w.must(func(rank int, g *Group) error {
		data := make([]byte, childBytes)
		for i := 0; ; i++ {
			if rank == 0 && i == 3 {
				time.AfterFunc(time.Millisecond, func() { disturb(child.Process) })
			}
			if err := g.AllReduce(ctx, data, reduce.Int32, reduce.Sum); err != nil {
				return check(err)
			}
		}
	})
}

func TestAKilledRankIsNamed(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		withChild(t, n, testContext(t), func(p *os.Process) { _ = p.Kill() }, func(err error) error {
			return expect(err, Gone, []int{childRank}, "rank 3")
		})
	})
}

func TestAFrozenRankIsNamed(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		t.Parallel()
		ctx := expiring{context.Background(), make(chan struct{})}
		var knows [childRank]atomic.Bool // that it waits for the child alone
		watched := network{n.name, func(c *Config) {
			n.configure(c)
			c.OnWait = func(_ string, missing []int) { knows[c.Rank].Store(slices.Equal(missing, []int{childRank})) }
		}}
		freeze := func(p *os.Process) {
			defer close(ctx.done)
			_ = p.Signal(syscall.SIGSTOP)
			for rank := range knows {
				for began := time.Now(); !knows[rank].Load() && time.Since(began) < time.Minute; {
					time.Sleep(10 * time.Millisecond)
				}
			}
		}
		withChild(t, watched, ctx, freeze, func(err error) error { return expect(err, Timeout, []int{childRank}, "rank 3") })
	})
}
