package muster

import (
	"context"
	"iter"

	"github.com/muster/muster/internal/wire/proto"
)

// A Map has this many arguments unfinished for each rank, and this many whose results it has yet to yield.
const mapUnfinished, mapAhead = 2, 64

// Map runs the task once for each argument, on whichever of the pool's ranks is free, and yields the results in the
// order of the arguments, which it reads as it needs them. An error is the last thing yielded. Leaving the loop early
// cancels the tasks under way.
func (t *Task[In, Out]) Map(ctx context.Context, pool *Pool, args iter.Seq[In]) iter.Seq2[Out, error] {
	return func(yield func(Out, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		ahead := mapAhead * max(1, pool.Size())
		finished, unfinished := make(chan struct{}, ahead), 0
		var calls []*call
		yieldFirst := func() bool {
			result, err := onlyResult[Out](calls[0])
			calls = calls[1:]
			return yield(result, err) && err == nil
		}
		for arg := range args {
			bodies, err := encodeArgs(t.name, arg)
			c := pool.start(ctx, proto.Submit{Name: t.name, Any: true}, bodies, err, nil)
			calls, unfinished = append(calls, c), unfinished+1
			go func() { <-c.done; finished <- struct{}{} }()
			if unfinished >= mapUnfinished*pool.Size() {
				<-finished
				unfinished--
			}
			for len(calls) >= ahead || len(calls) > 0 && calls[0].over() {
				if !yieldFirst() {
					return
				}
			}
		}
		for len(calls) > 0 {
			if !yieldFirst() {
				return
			}
		}
	}
}

func (c *call) over() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// onlyResult waits for a call that one rank answers.
func onlyResult[Out any](c *call) (result Out, err error) {
	<-c.done
	if c.err != nil {
		return result, c.err
	}
	for _, data := range c.results {
		result, err = decodeResult[Out](c, data)
	}
	return result, err
}
