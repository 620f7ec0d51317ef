package collective

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/muster/muster/internal/job"
)

func TestMain(m *testing.M) {
	// Ranks yield their CPU to threads, not to goroutines, and here they are goroutines.
	runtime.GOMAXPROCS(32)
	m.Run()
}

type memoryStore struct {
	mu      sync.Mutex
	values  map[string][]byte
	changed chan struct{}
}

func newMemoryStore() *memoryStore {
	return &memoryStore{values: map[string][]byte{}, changed: make(chan struct{})}
}

func (s *memoryStore) Set(_ context.Context, key string, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[key] = value
	close(s.changed)
	s.changed = make(chan struct{})
	return nil
}

func (s *memoryStore) Get(ctx context.Context, key string) ([]byte, error) {
	for {
		s.mu.Lock()
		value, changed := s.values[key], s.changed
		s.mu.Unlock()
		if value != nil {
			return value, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// A network is a way to connect ranks.
type network struct {
	name      string
	configure func(*Config)
}

var (
	sharedMemory = network{"shm", func(*Config) {}}
	plainTCP     = network{"tcp", func(c *Config) { c.ForceTCP = true }}
	encrypted    = network{"encrypted", func(c *Config) {
		c.Encrypt = c.Rank%2 == 0
		place(c, "abcdefghi")
	}}
	// The hosts differ in size, and their ranks are not consecutive.
	mixed = network{"mixed", func(c *Config) { place(c, "aabbacbaa") }}
	// These take three ranks on a host for many, and give a rank two children.
	oneTree = network{"tree", func(c *Config) { c.maxMeshed = 2 }}
	trees   = network{"trees", func(c *Config) {
		c.maxMeshed = 2
		place(c, "aabaacbaa")
	}}
)

// place puts the ranks on pretended hosts, of which there is a letter for each rank.
func place(c *Config, hosts string) {
	c.namespace, c.Hosts = hosts[c.Rank:][:1], nil
	for _, letter := range hosts[:c.Size] {
		c.Hosts = append(c.Hosts, fmt.Sprint("127.0.0.", 1+letter-'a'))
	}
}

func onEachNetwork(t *testing.T, test func(*testing.T, network)) {
	for _, n := range []network{sharedMemory, plainTCP, encrypted, mixed, oneTree, trees} {
		t.Run(n.name, func(t *testing.T) { test(t, n) })
	}
}

// A world is a job whose ranks are goroutines.
type world struct {
	t         *testing.T
	ctx       context.Context
	config    Config
	network   network
	endpoints []*Endpoint
}

// planWorld opens no rank yet.
func planWorld(t *testing.T, size int, n network) *world {
	config := Config{Size: size, Key: []byte("a key"), Store: newMemoryStore()}
	return &world{t: t, ctx: testContext(t), config: config, network: n, endpoints: make([]*Endpoint, size)}
}

// testContext has a deadline that only a hang should reach. On an overloaded host a call takes 10 ms or more.
func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func newWorld(t *testing.T, size int, n network) *world {
	w := planWorld(t, size, n)
	for rank := range size {
		w.open(rank)
	}
	return w
}

func (w *world) open(rank int) *Endpoint {
	w.t.Helper()
	config := w.config
	config.Rank = rank
	w.network.configure(&config)
	e, err := Open(w.ctx, config)
	if err != nil {
		w.t.Fatal(err)
	}
	// As in a job, the world lasts. If it were collected between calls, this rank would count them afresh.
	all := e.World()
	w.t.Cleanup(func() {
		e.Close()
		runtime.KeepAlive(all)
	})
	w.endpoints[rank] = e
	return e
}

// World is the group of all ranks.
func (e *Endpoint) World() *Group {
	g, _ := e.Group("world", job.RanksWhere(e.config.Size, func(int) bool { return true }))
	return g
}

// each runs f on every open rank at once, and returns the errors by rank.
func (w *world) each(f func(rank int, g *Group) error) []error {
	errs := make([]error, len(w.endpoints))
	var ranks sync.WaitGroup
	for rank, e := range w.endpoints {
		if e != nil {
			ranks.Go(func() { errs[rank] = f(rank, e.World()) })
		}
	}
	ranks.Wait()
	return errs
}

func (w *world) must(f func(rank int, g *Group) error) {
	w.t.Helper()
	if err := errors.Join(w.each(f)...); err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) barrier(_ int, g *Group) error { return g.Barrier(w.ctx) }

// expect checks an error's reason, the ranks that it blames and what its text contains.
func expect(err error, reason Reason, ranks []int, texts ...string) error {
	var e *Error
	if !errors.As(err, &e) || e.Reason != reason || ranks != nil && !slices.Equal(e.Ranks, ranks) {
		return fmt.Errorf("want reason %d and ranks %v, got %#v", reason, ranks, err)
	}
	for _, text := range texts {
		if !strings.Contains(e.Text, text) {
			return fmt.Errorf("want %q in %q", text, e.Text)
		}
	}
	return nil
}
