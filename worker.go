package muster

import (
	"bytes"
	"cmp"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/internal/collective/world"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

var mainCalled atomic.Bool

// Main must come first in the main function of a program that uses a [Pool], or in its TestMain. In a process that
// the pool started it does that process's work, and never returns. Otherwise it returns at once.
func Main() {
	launch.Internal()
	mainCalled.Store(true)
	if os.Getenv(proto.EnvWorker) == "" {
		return
	}
	os.Unsetenv(proto.EnvWorker) // our own children are no workers
	if err := work(); err != nil {
		fmt.Fprintln(os.Stderr, "muster: worker:", err)
		os.Exit(job.ExitInternal)
	}
	os.Exit(0)
}

// buildName tells this program from any whose tasks might differ.
var buildName = sync.OnceValue(func() string {
	id := []byte("unknown")
	if self, err := elf.Open("/proc/self/exe"); err == nil {
		defer self.Close()
		const noteHeader, shown = 16, 20
		if note := self.Section(".note.go.buildid"); note != nil {
			if data, _ := note.Data(); len(data) >= noteHeader+shown {
				data = bytes.TrimRight(data, "\x00")
				id = data[len(data)-shown:] // the hash of the binary's content
			}
		}
	}
	return fmt.Sprintf("Go build %s (%s)", id, runtime.Version())
})

// worker runs tasks, one at a time, on the main goroutine.
type worker struct {
	all    *Group
	world  *world.World
	ownDir string // where it started

	mu          sync.Mutex
	current     uint64
	cancel      context.CancelCauseFunc
	interrupted map[uint64]error // tasks that are yet to come
}

func work() error {
	all, err := share(context.Background())
	if err != nil {
		return err
	}
	noRecovery.Store(true)
	all.owner = false // a task cannot close it
	w := &worker{all: all, world: all.group.World, interrupted: map[uint64]error{}}
	w.ownDir, _ = os.Getwd()
	session, tasks := w.world.Session, make(chan wire.Frame, 1)
	w.world.Handle(func(f wire.Frame) {
		switch m := f.Message.(type) {
		case proto.Task, proto.Reset:
			tasks <- f
		case proto.TaskOver:
			w.over(m)
		}
	})
	enlist := wire.Frame{Message: proto.Enlist{Runtime: buildName()}}
	session.Send(enlist)
	for {
		select {
		case f := <-tasks:
			if reset, ok := f.Message.(proto.Reset); ok {
				w.world.Reset()
				beginAttempt(reset.Attempt)
				session.Send(enlist)
				continue
			}
			var result proto.Result
			w.world.BeginTask(f.Call)
			body, err := w.run(f)
			if err != nil {
				result.Error, result.Kind = describe(err), secondaryKind(err)
				w.world.FailTask()
			}
			session.Send(wire.Frame{Message: result, Call: f.Call, Body: body})
			body.Release()
			w.world.EndTask() // after the result, so that this rank's error comes before those that it causes
		case <-session.Done():
			return nil
		}
	}
}

// describe gives an error's text, or its two ends if it would not fit in a message.
func describe(err error) string {
	const half = 512 << 10
	text := cmp.Or(err.Error(), "an error without a message")
	if len(text) <= 2*half {
		return text
	}
	return text[:half] + "\n...\n" + text[len(text)-half:]
}

func (w *worker) over(m proto.TaskOver) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case !m.Interrupt:
	case m.Task == w.current:
		w.cancel(errors.New(m.Why))
	case m.Task > w.current:
		w.interrupted[m.Task] = errors.New(m.Why)
	}
}

func (w *worker) run(f wire.Frame) (result *wire.Blob, err error) {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	w.mu.Lock()
	w.current, w.cancel, err = f.Call, cancel, w.interrupted[f.Call]
	delete(w.interrupted, f.Call)
	w.mu.Unlock()

	data, readErr := readBody(f.Body)
	if err != nil || readErr != nil {
		return nil, cmp.Or(err, readErr)
	}
	name, data, _ := bytes.Cut(data, []byte{0})
	dir, data, _ := bytes.Cut(data, []byte{0})
	task, known := registry.Load(string(name))
	if !known {
		return nil, errors.New("it is not registered: call Register before Main, as in a package-level variable")
	}
	if os.Chdir(string(dir)) != nil { // this machine lacks the driver's folder
		os.Chdir(w.ownDir)
	}

	defer func() {
		if r := recover(); r != nil {
			result, err = nil, fmt.Errorf("panic: %v\n\n%s", r, debug.Stack())
		}
	}()
	return task.(handler)(ctx, w.all, data, func(item *wire.Blob) error {
		defer item.Release()
		_, err := w.world.Session.Call(ctx, proto.Item{Task: f.Call}, item)
		return err
	})
}
