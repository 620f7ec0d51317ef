package main

// #include "muster.h"
import "C"

import (
	"math"
	"sync"

	"github.com/muster/muster/internal/collective/reduce"
	"github.com/muster/muster/internal/collective/world"
)

// startedCalls holds a started for each number that the caller has not freed.
var startedCalls sync.Map

type started struct {
	*world.Request
	world *world.World
}

func (c *call) start(g *world.Group) {
	own := *c // the caller's is gone when this returns
	own.interrupted = nil
	var r *world.Request
	if c.verb == C.MUSTER_RECV_ANY {
		r = g.StartRecvAny(&own, elements[byte](c.dst), reduce.Type(c.element), int64(c.tag), &elements[int](c.src)[0])
	} else {
		r = g.Start(&own, c.queue(), own.perform)
	}
	startedCalls.Store(c.request, started{r, g.World})
}

func (c *call) queue() world.Queue {
	switch c.verb {
	case C.MUSTER_SEND:
		return world.Sends(int(c.peer), int64(c.tag))
	case C.MUSTER_RECV:
		return world.Receives(int(c.peer), int64(c.tag))
	}
	return world.Collectives
}

// follow waits for a started call, or frees it.
func (c *call) follow() *C.char {
	number := c.tag
	if c.verb == C.MUSTER_FREE {
		startedCalls.Delete(number)
		return nil
	}
	found, _ := startedCalls.Load(number)
	r, ok := found.(started)
	if !ok {
		return nil
	}
	if math.IsInf(float64(c.timeout), 1) { // or the end of the wait would be the end of the call
		r.RunIfDue(c)
	}
	if !r.Ended() && (c.timeout <= 0 || !r.Await(c)) {
		return C.CString(inProgress)
	}
	if err := r.Wait(); err != nil {
		return encode(failure(r.world.Explain(err)))
	}
	return nil
}

const inProgress = "null"
