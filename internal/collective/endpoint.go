package collective

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"
)

// Store is where ranks publish their addresses, one key each, which never changes.
type Store interface {
	Set(ctx context.Context, key string, value []byte) error
	// Get waits until the key is present, or until ctx ends.
	Get(ctx context.Context, key string) ([]byte, error)
}

// Config describes one rank's place in its job.
type Config struct {
	Rank, Size int
	// Key is the secret that the ranks share. It authenticates every link.
	Key   []byte
	Store Store
	// Generation counts the endpoints that this rank has opened before on the same Store, which still holds their
	// addresses. Only endpoints of one generation meet.
	Generation int
	// Hosts has each rank's IP address, the same list on every rank. Ranks with one address count as one host.
	// Nil means that all are on loopback.
	Hosts []string
	// Listen opens a TCP listener on host, which is empty for all interfaces. Nil takes any free port.
	Listen func(host string) (net.Listener, error)
	// Quota is how many CPUs this host's ranks may keep busy between them, whatever their masks. Zero is no limit.
	Quota int
	// ForceTCP rules out shared memory, and Encrypt encrypts TCP. Either applies to all of this rank's links.
	ForceTCP, Encrypt bool
	// OnWait, if set, is told when a call has waited for a second, and again whenever the missing world ranks change.
	// When that wait ends, it is called with "". It runs on the waiting goroutine.
	OnWait func(what string, missing []int)
	// OnFinish, if set, is called at the end of each call that succeeds, on its goroutine.
	OnFinish func()

	// Tests set these to simulate several hosts, or large ones.
	namespace string
	maxMeshed int
	cpus      *big.Int
}

// Endpoint is one rank's end of all its links. Its methods may be called from any goroutine.
type Endpoint struct {
	config         Config
	address        address
	links          []*link     // by world rank; nil for this rank
	localChunk     int         // the largest payload in shared memory
	oversubscribed atomic.Bool // ranks outnumber CPUs
	yielder        yielder
	spare          *os.File // a descriptor to give up when none is left; see call.localFailure

	// Twice the number of the running task, plus one once it has ended.
	epoch       atomic.Uint64
	abortsBelow atomic.Uint64 // no epoch from here on is in aborts
	closed      atomic.Bool
	dissolved   atomic.Pointer[dissolution]

	ctx            context.Context // ends the goroutines below
	cancel         context.CancelFunc
	workers        sync.WaitGroup
	controlPending chan struct{} // wakes the control sender
	lookUps        chan struct{} // holds one for each that is under way
	closeOnce      sync.Once

	mu      sync.Mutex // taken after a link's locks, never before
	groups  map[uint64]weak.Pointer[Group]
	freed   []uint64 // the latest to have left groups
	failed  []*Group // in this epoch
	aborts  map[uint64]error
	waiting []*waiter
	idle    []*waiter
}

// Open starts listening and publishes this rank's address. It waits for no other rank.
func Open(ctx context.Context, config Config) (*Endpoint, error) {
	if config.Hosts == nil && config.Size > 0 {
		config.Hosts = slices.Repeat([]string{"127.0.0.1"}, config.Size)
	}
	switch {
	case config.Rank < 0 || config.Rank >= config.Size:
		return nil, fmt.Errorf("there is no rank %d in a world of %d", config.Rank, config.Size)
	case len(config.Hosts) != config.Size:
		return nil, fmt.Errorf("%d hosts were given for %d ranks", len(config.Hosts), config.Size)
	case config.Size > 1 && (len(config.Key) == 0 || config.Store == nil):
		return nil, errors.New("collectives need a key and a store")
	}

	e := &Endpoint{
		config:         config,
		links:          make([]*link, config.Size),
		controlPending: make(chan struct{}, 1),
		lookUps:        make(chan struct{}, maxLookUps),
		groups:         map[uint64]weak.Pointer[Group]{},
		aborts:         map[uint64]error{},
	}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	perHost, most := map[string]int{}, 0
	for rank, host := range config.Hosts {
		if rank != config.Rank {
			e.links[rank] = &link{endpoint: e, rank: rank}
		}
		perHost[host]++
		most = max(most, perHost[host])
	}
	e.localChunk = localChunk(most)
	if config.Size > 1 {
		if err := e.listen(ctx); err != nil {
			e.Close()
			return nil, fmt.Errorf("opening rank %d for collectives: %w", config.Rank, err)
		}
		e.workers.Go(e.runControlSender)
	}
	return e, nil
}

// localChunk shrinks as a host's ranks grow in number, since each pair of them has its own memory.
func localChunk(ranksPerHost int) int {
	const largest, smallest, perRank = 128 << 10, 16 << 10, 1 << 20
	chunk := largest
	for chunk > smallest && chunk*(ranksPerHost-1) > perRank {
		chunk /= 2
	}
	return chunk
}

// Fail says that a rank has died or left. What it sent before is still delivered; calls that need more of it fail.
func (e *Endpoint) Fail(rank int, cause error) {
	if rank >= 0 && rank < len(e.links) && e.links[rank] != nil {
		e.links[rank].lost.Store(&loss{cause: cause, at: time.Now(), reported: true})
		e.wake(nil)
	}
}

type dissolution struct {
	rank  int
	cause error
}

// Dissolve fails every call, in progress or later and in whichever group, as one that has lost this rank.
func (e *Endpoint) Dissolve(rank int, cause error) {
	e.dissolved.CompareAndSwap(nil, &dissolution{rank, cause})
	e.wake(nil)
}

// BeginEpoch starts task n, which must be later than any before it. Every group works again, and calls match only
// calls of the same task. It does no I/O.
func (e *Endpoint) BeginEpoch(n uint64) { e.advance(2 * n) }

// EndEpoch says that the running task is over on this rank, so that others stop waiting for its calls even if no
// further task comes.
func (e *Endpoint) EndEpoch() { e.advance(e.epoch.Load() | 1) }

func (e *Endpoint) advance(epoch uint64) {
	e.mu.Lock()
	if epoch > e.epoch.Load() {
		e.epoch.Store(epoch)
		e.failed = nil
		maps.DeleteFunc(e.aborts, func(aborted uint64, _ error) bool { return aborted < epoch })
	}
	e.mu.Unlock()
	e.wake(nil)
	e.wakeControlSender()
}

// Abort fails every call of task n on this rank, whether that task is running or yet to begin.
func (e *Endpoint) Abort(n uint64, cause error) {
	e.mu.Lock()
	if _, again := e.aborts[2*n]; !again && 2*n >= e.epoch.Load() {
		e.aborts[2*n] = cause
		e.abortsBelow.Store(max(e.abortsBelow.Load(), 2*n+1))
	}
	e.mu.Unlock()
	e.wake(nil)
}

func (e *Endpoint) aborted(epoch uint64) (bool, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	cause, ok := e.aborts[epoch]
	return ok, cause
}

// Close fails the calls in progress and frees everything. It may be called again.
func (e *Endpoint) Close() {
	e.closeOnce.Do(func() {
		e.linger()
		e.mu.Lock()
		e.closed.Store(true)
		for _, s := range e.idle {
			s.close()
		}
		e.idle, e.failed = nil, nil
		e.mu.Unlock()
		e.wake(nil)
		e.cancel()
		e.workers.Wait()
		_ = e.spare.Close()
		for _, l := range e.links {
			if l != nil {
				l.close()
			}
		}
	})
}

// linger gives what has been sent, and the causes of failures, some time to leave this host.
func (e *Endpoint) linger() {
	const limit = 5 * time.Second
	start := time.Now()
	for _, l := range e.links {
		for l != nil && e.dissolved.Load() == nil && l.delivering() && time.Since(start) < limit {
			time.Sleep(time.Millisecond)
		}
	}
}

// spawn runs f on a goroutine that Close waits for, unless Close has begun.
func (e *Endpoint) spawn(f func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed.Load() {
		e.workers.Go(f)
	}
}

// pause sleeps, and reports whether the endpoint is still open.
func (e *Endpoint) pause(d time.Duration) bool {
	select {
	case <-e.ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
