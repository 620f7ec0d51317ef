package proxy

import (
	"time"

	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// A write is sent at once unless an earlier one is unanswered; those that come meanwhile then go together. An arrival at
// a barrier waits for the agent's other ranks, as the barrier could not be passed any sooner. It waits only so long,
// since the leader must come to know of a wait that lasts.
const (
	holdTime = time.Second
	// poolHoldTime is short, because the leader may know that a rank has left the task, and will never come.
	poolHoldTime = 20 * time.Millisecond
	// A batch has at most this many requests, and values of at most this size.
	maxBatch, maxValue = 1024, 4 << 10
)

type batch struct {
	holdTime time.Duration
	rankLeft bool // so barriers fail, and no arrival is held
	timer    *time.Timer
	held     []proto.Batched
	heldAt   []time.Time
	clients  map[uint32]bool // that have a request in held

	writes   map[proto.Call]bool // unanswered; true once sent
	sent     int                 // how many of those have been sent
	arrivals map[proto.Call]arrival
	arrived  map[proto.Space]map[int]int // unanswered arrivals, by rank
}

type arrival struct {
	space proto.Space
	rank  int
}

func newBatch(pool bool) batch {
	b := batch{
		holdTime: holdTime, clients: map[uint32]bool{}, writes: map[proto.Call]bool{},
		arrivals: map[proto.Call]arrival{}, arrived: map[proto.Space]map[int]int{},
	}
	if pool {
		b.holdTime = poolHoldTime
	}
	return b
}

func (g *gang) hold(request proto.Batched) {
	b := &g.batch
	b.held, b.heldAt, b.clients[request.Client] = append(b.held, request), append(b.heldAt, time.Now()), true
	if len(b.held) == maxBatch {
		g.flush()
	} else if b.timer == nil {
		b.timer = time.AfterFunc(b.holdTime, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.flush()
		})
	}
}

func (g *gang) flush() {
	b := &g.batch
	if b.timer != nil {
		b.timer.Stop()
		b.timer = nil
	}
	if len(b.held) == 0 {
		return
	}
	for i := range b.held {
		b.held[i].Age = time.Since(b.heldAt[i])
		if sent, unanswered := b.writes[b.held[i].Call]; unanswered && !sent {
			b.writes[b.held[i].Call] = true
			b.sent++
		}
	}
	g.toLeader(wire.Frame{Message: proto.Batch{Requests: b.held}})
	b.held, b.heldAt = nil, b.heldAt[:0]
	clear(b.clients)
}

// forward sends a frame by itself, after what its client has asked before.
func (g *gang) forward(f wire.Frame) {
	if g.batch.clients[f.Client] {
		g.flush()
	}
	g.toLeader(f)
}

// unanswered reports whether a call is in use. The leader refuses a request that repeats one.
func (b *batch) unanswered(call proto.Call) bool {
	_, writes := b.writes[call]
	_, arrives := b.arrivals[call]
	return writes || arrives
}

func (g *gang) write(f wire.Frame, set proto.Set) {
	g.invalidate(cacheKey{set.Space, string(set.Key)})
	b := &g.batch
	if f.Body.Len()+int64(len(set.Key)+len(set.Space)) > maxValue || f.Body.Files() != nil || b.unanswered(callOf(f)) {
		g.forward(f)
		return
	}
	value, _ := f.Body.Read() // only a file could fail
	b.writes[callOf(f)] = false
	g.hold(proto.Batched{Call: callOf(f), Set: &set, Value: value})
	if b.sent == 0 {
		g.flush()
	}
}

func (g *gang) arrive(f wire.Frame, barrier proto.Barrier, rank int) {
	b := &g.batch
	if len(barrier.Space) > maxValue || b.unanswered(callOf(f)) {
		g.forward(f)
		return
	}
	if b.arrived[barrier.Space] == nil {
		b.arrived[barrier.Space] = map[int]int{}
	}
	b.arrivals[callOf(f)] = arrival{barrier.Space, rank}
	b.arrived[barrier.Space][rank]++
	g.hold(proto.Batched{Call: callOf(f), Barrier: &barrier})
	if b.rankLeft || len(b.arrived[barrier.Space]) == g.view.Count {
		g.flush()
	}
}

// answered forgets a call, and sends the writes that have waited for it.
func (g *gang) answered(call proto.Call) {
	b := &g.batch
	if sent, known := b.writes[call]; known {
		delete(b.writes, call)
		if sent {
			b.sent--
		}
		if b.sent == 0 && len(b.writes) > 0 {
			g.flush()
		}
	}
	if a, known := b.arrivals[call]; known {
		delete(b.arrivals, call)
		ranks := b.arrived[a.space]
		ranks[a.rank]--
		if ranks[a.rank] == 0 {
			delete(ranks, a.rank)
		}
		if len(ranks) == 0 {
			delete(b.arrived, a.space)
			g.barrierPassed(a.space)
		}
	}
}

// dropCalls forgets the arrivals of a client that has gone, and reports whether it had any. Its writes are answered.
func (g *gang) dropCalls(client uint32) (waiting bool) {
	for call := range g.batch.arrivals {
		if call.Client == client {
			g.answered(call)
			waiting = true
		}
	}
	return waiting
}
