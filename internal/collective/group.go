package collective

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync/atomic"
	"time"
	"weak"

	"github.com/muster/muster/internal/collective/reduce"
)

// Group is a list of ranks that do collectives together. They must make the same collective calls in the same order,
// one at a time. Sends, receives and other groups' calls may run beside those, on other goroutines.
//
// The ranks that its methods take are positions in the list. Every error that they return is an *Error.
type Group struct {
	endpoint *Endpoint
	name     string
	id       uint64
	ranks    []int
	me       int
	links    []*link // by position; nil for this rank
	others   []*link
	failure  atomic.Pointer[failure]

	lastSender atomic.Int64 // of the latest message that RecvAny took

	// The rest belongs to the collective in progress, whose epoch plus one is in busy.
	busy         atomic.Uint64
	epoch, calls uint64
	layout       *layout
	connected    bool     // this rank has the addresses of its full meshes
	out, in      [][]byte // by position in a full mesh: what to exchange with it
	pending      []*link
	partial      []byte // the reduction of the ranks before this one
	staging      []byte // a leader's partial results for its host
	narrow, wide []byte // for an average
}

type failure struct {
	epoch uint64
	err   *Error
}

// Group returns the group with this name and these world ranks in this order, among which must be this rank. The same
// arguments give the same group, here and on its other members. It does no I/O.
// The endpoint does not keep the group alive, unless it has failed.
func (e *Endpoint) Group(name string, ranks []int) (*Group, error) {
	g := &Group{endpoint: e, name: name, ranks: slices.Clone(ranks), me: slices.Index(ranks, e.config.Rank)}
	seen := make([]bool, e.config.Size)
	for _, rank := range ranks {
		switch {
		case rank < 0 || rank >= e.config.Size:
			return nil, fmt.Errorf("group %q: there is no rank %d in a world of %d", name, rank, e.config.Size)
		case seen[rank]:
			return nil, fmt.Errorf("group %q lists rank %d twice", name, rank)
		}
		seen[rank] = true
		g.links = append(g.links, e.links[rank])
	}
	if g.me < 0 {
		return nil, fmt.Errorf("rank %d is not in group %q", e.config.Rank, name)
	}
	g.others = slices.Concat(g.links[:g.me], g.links[g.me+1:])
	g.id = digest(name)<<32 | digest(fmt.Sprint(name, ranks))

	e.mu.Lock()
	defer e.mu.Unlock()
	if existing := e.groups[g.id].Value(); existing != nil {
		return existing, nil
	}
	e.groups[g.id] = weak.Make(g)
	endpoint := weak.Make(e) // whose callbacks may lead back to the group, and would keep both for ever
	runtime.AddCleanup(g, func(id uint64) {
		if e := endpoint.Value(); e != nil {
			e.forgetGroup(id)
		}
	}, g.id)
	return g, nil
}

// maxFreed is how many freed groups a rank still knows. A slower member may be in the last call of one, and that must not
// pass for a disagreement on the members of a new group with the same name.
const maxFreed = 256

func (e *Endpoint) forgetGroup(id uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.groups[id].Value() == nil { // or it has been made again
		delete(e.groups, id)
		e.freed = append(e.freed[max(0, len(e.freed)+1-maxFreed):], id)
	}
}

// keepFailed keeps a group until its epoch ends. Made afresh, it would take the failed call's frames for its own.
func (e *Endpoint) keepFailed(g *Group, epoch uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if epoch == e.epoch.Load() && !e.closed.Load() {
		e.failed = append(e.failed, g)
	}
}

// digest makes half of a group's id. The upper half depends on the name alone.
func digest(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return uint64(binary.LittleEndian.Uint32(sum[:]))
}

// Rank is this rank's position in the group.
func (g *Group) Rank() int { return g.me }

// Size is the number of ranks in the group.
func (g *Group) Size() int { return len(g.ranks) }

// trimming is the value of Group.busy during Trim.
const trimming = math.MaxUint64

// Trim frees the buffers that the group keeps between calls, unless one is in progress. It also restarts the count of
// calls, so that members that make the group again agree on it whether or not their old one has been freed.
func (g *Group) Trim() {
	if g.busy.CompareAndSwap(0, trimming) {
		g.partial, g.staging, g.narrow, g.wide = nil, nil, nil, nil
		g.calls = 0
		g.busy.Store(0)
	}
}

// arguments are what the members' calls must agree on.
type arguments struct {
	verb  uint16
	bytes int
	t     reduce.Type
	op    reduce.Op
	root  int // or the peer of a Send or Recv
}

// start fills in a call and checks its arguments.
func (c *call) start(ctx context.Context, g *Group, a *arguments) *Error {
	c.ctx, c.endpoint, c.group, c.watched = ctx, g.endpoint, g, g.others
	c.header.Epoch, c.header.Group = g.endpoint.epoch.Load(), g.id
	c.element, c.op = a.t, a.op
	s := &c.header.Signature
	s.Verb, s.Bytes, s.Type, s.Op, s.Root = a.verb, int64(a.bytes), uint8(a.t), uint8(a.op), int32(a.root)
	switch {
	case c.interrupted():
		return c.interruption()
	case !a.t.Valid():
		return c.invalid("%v is not an element type", a.t)
	case !a.op.Valid():
		return c.invalid("%v is not a reduction", a.op)
	case a.bytes&(a.t.Size()-1) != 0:
		return c.invalid("%d bytes are not a whole number of %v", a.bytes, a.t)
	case a.root < 0 || a.root >= len(g.ranks):
		return c.invalid("there is no rank %d in a group of %d", a.root, len(g.ranks))
	}
	return nil
}

// begin starts a collective. Whatever it returns, end must follow.
func (c *call) begin(ctx context.Context, g *Group, a *arguments) *Error {
	if err := c.start(ctx, g, a); err != nil {
		return err
	}
	epoch := c.header.Epoch
	for !g.busy.CompareAndSwap(0, epoch+1) {
		if busy := g.busy.Load(); busy > epoch && busy != trimming {
			return c.invalid("another collective is in progress in this group")
		}
		time.Sleep(50 * time.Microsecond) // a call that an earlier task left behind is on its way out
	}
	if g.epoch != epoch {
		g.epoch, g.calls = epoch, 0
	}
	g.calls++
	c.number = g.calls
	return nil
}

func (c *call) end(err *Error) (result error) {
	if err != nil {
		result = c.fail(err)
	} else if finished := c.endpoint.config.OnFinish; finished != nil {
		finished()
	}
	if c.number > 0 {
		c.group.busy.Store(0)
	}
	return result
}

// grow returns n bytes of a buffer that is kept for later calls.
func grow(buffer *[]byte, n int) []byte {
	if len(*buffer) < n {
		*buffer = make([]byte, n)
	}
	return (*buffer)[:n]
}
