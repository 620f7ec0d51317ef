package muster

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"syscall"

	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// handler runs a task on its encoded argument. emit sends an item of a stream, and takes it over.
type handler func(ctx context.Context, g *Group, arg []byte, emit func(*wire.Blob) error) (*wire.Blob, error)

var registry sync.Map // of handlers, by name

func register[In any](name string, run func(context.Context, *Group, In, func(*wire.Blob) error) (*wire.Blob, error)) {
	h := handler(func(ctx context.Context, g *Group, data []byte, emit func(*wire.Blob) error) (*wire.Blob, error) {
		arg, err := decode[In](data)
		if err != nil {
			return nil, fmt.Errorf("decoding the argument: %w", err)
		}
		return run(ctx, g, arg, emit)
	})
	if _, taken := registry.LoadOrStore(name, h); taken || strings.ContainsRune(name, 0) {
		panic(fmt.Sprintf("muster: the task name %q is taken, or invalid", name))
	}
}

// encodeArgs makes the bodies that a worker's run takes apart: the name, the working folder and the argument.
func encodeArgs[In any](name string, args ...In) (bodies []*wire.Blob, _ error) {
	dir, _ := syscall.Getwd()
	for _, arg := range args {
		body, err := encode([]byte(name+"\x00"+dir+"\x00"), arg)
		if err != nil {
			releaseAll(bodies)
			return nil, fmt.Errorf("encoding the argument of task %s: %w", name, err)
		}
		bodies = append(bodies, body)
	}
	return bodies, nil
}

func releaseAll(bodies []*wire.Blob) {
	for _, body := range bodies {
		body.Release()
	}
}

// Task is a function that the workers of a [Pool] can run. Arguments and results cross as encoding/gob writes them.
//
// Every rank runs its tasks in the same order, one at a time. When the context of a call ends, the task is dropped
// if no rank has begun it; otherwise the contexts that it got on the workers are cancelled.
type Task[In, Out any] struct{ name string }

// Register names a task. Go cannot send a function to another process, so each must register it before [Main]: in a
// package-level variable, say. g is the group of all workers, and package-level variables keep a worker's state.
// Register panics if the name is taken.
func Register[In, Out any](name string, f func(ctx context.Context, g *Group, arg In) (Out, error)) *Task[In, Out] {
	register(name, func(ctx context.Context, g *Group, arg In, _ func(*wire.Blob) error) (*wire.Blob, error) {
		result, err := f(ctx, g, arg)
		if err != nil {
			return nil, err
		}
		body, err := encode(nil, result)
		if err != nil {
			return nil, fmt.Errorf("encoding the result: %w", err)
		}
		return body, nil
	})
	return &Task[In, Out]{name}
}

// Call runs the task on each of the pool's ranks, and returns the results in rank order. The first error on any
// rank ends the call at once.
func (t *Task[In, Out]) Call(ctx context.Context, pool *Pool, arg In) ([]Out, error) {
	return t.Submit(ctx, pool, arg).Wait()
}

// Scatter is Call with an argument for each rank.
func (t *Task[In, Out]) Scatter(ctx context.Context, pool *Pool, args []In) ([]Out, error) {
	if len(args) != pool.Size() {
		return nil, fmt.Errorf("task %s: %d arguments for %d ranks", t.name, len(args), pool.Size())
	}
	return t.submit(ctx, pool, args...).Wait()
}

// Submit queues the task. It waits only while the pool's queue is full. ctx governs the task until it is over.
func (t *Task[In, Out]) Submit(ctx context.Context, pool *Pool, arg In) *Future[Out] {
	return t.submit(ctx, pool, arg)
}

func (t *Task[In, Out]) submit(ctx context.Context, pool *Pool, args ...In) *Future[Out] {
	bodies, err := encodeArgs(t.name, args...)
	c := pool.start(ctx, proto.Submit{Name: t.name, Gather: true}, bodies, err, nil)
	return &Future[Out]{c.done, sync.OnceValues(func() ([]Out, error) {
		<-c.done
		if c.err != nil {
			return nil, c.err
		}
		results := make([]Out, len(c.ranks))
		for i, rank := range c.ranks {
			if results[i], err = decodeResult[Out](c, c.results[rank]); err != nil {
				return nil, err
			}
		}
		return results, nil
	})}
}

func decodeResult[Out any](c *call, data []byte) (Out, error) {
	result, err := decode[Out](data)
	if err != nil {
		err = fmt.Errorf("decoding the result of task %s: %w", c.name, err)
	}
	return result, err
}

// Future is a task that has been submitted.
type Future[Out any] struct {
	done <-chan struct{}
	wait func() ([]Out, error)
}

// Done returns a channel that is closed when Wait would no longer block.
func (f *Future[Out]) Done() <-chan struct{} { return f.done }

// Wait returns what [Task.Call] would.
func (f *Future[Out]) Wait() ([]Out, error) { return f.wait() }
