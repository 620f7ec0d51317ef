package main

/*
#include "muster.h"

static int interrupted(muster_call *call) { return call->interrupted && call->interrupted(call); }
*/
import "C"

import (
	"context"
	"fmt"
	"math"
	"time"
	"unsafe"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/reduce"
	"github.com/muster/muster/internal/collective/world"
)

//export muster_run
func muster_run(request *C.muster_call) *C.char {
	c := (*call)(request)
	if c.verb >= C.MUSTER_WAIT {
		return c.follow()
	}
	g, err := byHandle(int(c.group))
	if err != nil {
		return encode(failure(err))
	}
	if c.request != 0 {
		c.start(g)
		return nil
	}
	if err := c.run(g); err != nil {
		return encode(failure(g.World.Explain(err)))
	}
	return nil
}

// A call is its own context, and one that never closes a channel: collectives ask for Err while they wait, on the
// caller's thread. So a call needs no timer, goroutine or allocation, and can ask its caller whether to go on.
type call C.muster_call

func (c *call) run(group *world.Group) error {
	if c.verb == C.MUSTER_SPLIT {
		choice := elements[int](c.dst)
		_, err := group.Split(c, string(elements[byte](c.src)), choice[0], choice[1])
		return err
	}
	group.Drain(c, c.queue())
	g, err := group.Open(c)
	if err != nil {
		return err
	}
	return c.perform(c, g)
}

func (c *call) perform(ctx context.Context, g *collective.Group) error {
	dst, src := elements[byte](c.dst), elements[byte](c.src)
	t, op, peer := reduce.Type(c.element), reduce.Op(c.op), int(c.peer)
	switch c.verb {
	case C.MUSTER_BARRIER:
		return g.Barrier(ctx)
	case C.MUSTER_BROADCAST:
		return g.Broadcast(ctx, dst, t, peer)
	case C.MUSTER_REDUCE:
		return g.Reduce(ctx, dst, t, op, peer)
	case C.MUSTER_ALL_REDUCE:
		return g.AllReduce(ctx, dst, t, op)
	case C.MUSTER_ALL_GATHER:
		return g.AllGather(ctx, dst, src, t)
	case C.MUSTER_GATHER:
		return g.Gather(ctx, dst, src, t, peer)
	case C.MUSTER_SCATTER:
		return g.Scatter(ctx, dst, src, t, peer)
	case C.MUSTER_REDUCE_SCATTER:
		return g.ReduceScatter(ctx, dst, src, t, op)
	case C.MUSTER_ALL_TO_ALL:
		return g.AllToAll(ctx, dst, src, t, elements[int](c.dst_counts), elements[int](c.src_counts))
	case C.MUSTER_SEND:
		return g.Send(ctx, dst, t, peer, int64(c.tag))
	case C.MUSTER_RECV:
		return g.Recv(ctx, dst, t, peer, int64(c.tag))
	}
	return fmt.Errorf("there is no verb %d", c.verb)
}

func elements[T byte | int](b C.muster_buffer) []T {
	if b.size == 0 {
		return nil
	}
	return unsafe.Slice((*T)(b.data), uintptr(b.size)/unsafe.Sizeof(T(0)))
}

// askEvery keeps short calls from asking at all: for Python, that means taking the interpreter's lock.
const askEvery = 20 * time.Millisecond

var (
	loaded  = time.Now()
	endings = [...]error{nil, context.DeadlineExceeded, context.Canceled}
)

// Values of a call's state.over, which index endings.
const (
	timedOut = iota + 1
	canceled
)

func (c *call) Err() error {
	s := &c.state
	if s.checked == 0 { // most calls ask only once, and without a timeout they need not read the clock
		s.checked = 1
		if math.IsInf(float64(c.timeout), 1) {
			return nil
		}
	}
	now := C.int64_t(time.Since(loaded))
	switch {
	case s.over != 0:
	case s.began == 0:
		s.began, s.asked = now, now
	case time.Duration(now-s.began).Seconds() >= float64(c.timeout):
		s.over = timedOut
	case time.Duration(now-s.asked) >= askEvery:
		s.asked = now
		if C.interrupted((*C.muster_call)(c)) != 0 {
			s.over = canceled
		}
	}
	return endings[s.over]
}

func (*call) Done() <-chan struct{}       { return nil }
func (*call) Deadline() (time.Time, bool) { return time.Time{}, false }
func (*call) Value(any) any               { return nil }
