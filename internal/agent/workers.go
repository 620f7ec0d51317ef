package agent

import (
	"bytes"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// worker is a rank's part in a pool. It gets one task at a time, so that all it prints belongs to one driver.
type worker struct {
	peer      *peer        // nil until it has enlisted
	tasks     []queuedTask // it is in the first
	dismissed bool
	dumper    atomic.Pointer[dumper]
}

type queuedTask struct {
	number, driver uint64
	body           *wire.Blob
}

func (g *gang) enlist(hello proto.Hello, p *peer) *rank {
	r := g.rank(hello.Rank)
	if r == nil || hello.Attempt != g.attempt.Number || r.peer != nil {
		return nil
	}
	r.peer = p
	return r
}

func (g *gang) queue(f wire.Frame, m proto.Queue) {
	for _, number := range m.Ranks {
		if r := g.rank(number); r != nil && r.peer != nil {
			if r.tasks = append(r.tasks, queuedTask{f.Call, m.Driver, f.Body.Retain()}); len(r.tasks) == 1 {
				r.feed()
			}
		}
	}
}

func (r *rank) feed() {
	task := &r.tasks[0]
	r.divert(r.gang.voicesFor(task.driver, r))
	r.peer.link.Send(wire.Frame{Message: proto.Task{}, Call: task.number, Body: task.body})
	task.body.Release()
	task.body = nil
}

func (r *rank) divert(v voices) {
	r.stdout.Redirect(v.out)
	r.stderr.Redirect(v.err)
}

// flushOutput runs off the loop.
func (r *rank) flushOutput() {
	r.stdout.Flush()
	r.stderr.Flush()
}

func (r *rank) taskDone() {
	if len(r.tasks) > 0 {
		r.tasks = slices.Delete(r.tasks, 0, 1)
	}
	if len(r.tasks) > 0 && !r.dismissed {
		r.feed()
	} else {
		r.divert(r.voices)
	}
}

func (r *rank) dropTasks() {
	for _, task := range r.tasks {
		task.body.Release()
	}
	r.tasks = nil
}

// hungUp deals with a worker whose connection has ended. It is usually exiting; if not, it could never answer.
func (r *rank) hungUp() {
	g := r.gang
	g.agent.loop.After(g.agent.Spec.FailGrace, func() {
		if r.ended.IsZero() && !r.dismissed {
			g.family.signal(syscall.SIGKILL, r.Rank)
		}
	})
}

// dismiss hangs up on the workers, which is an idle one's cue to exit in the ordinary way.
func (g *gang) dismiss() {
	if g == nil {
		return
	}
	var busy []int
	for _, r := range g.ranks {
		r.dismissed, r.Stopped = true, r.Stopped || r.ended.IsZero()
		if r.peer != nil {
			r.peer.link.Close()
		}
		if r.peer == nil || len(r.tasks) > 0 {
			busy = append(busy, r.Rank)
		}
	}
	if busy != nil {
		g.family.signal(syscall.SIGTERM, busy...)
	}
}

// driverConsole shows what tasks print at the driver that sent them.
type driverConsole struct {
	driver  uint64
	console *output.Console
	voices  map[*rank]voices
}

func (g *gang) voicesFor(driver uint64, r *rank) voices {
	a := g.agent
	if g.driver == nil || g.driver.driver != driver {
		a.consoles++
		stdout := driverWriter{a, proto.Output{Driver: driver, Source: a.consoles}, a.Console.Out.Plain()}
		stderr := driverWriter{a, proto.Output{Driver: driver, Source: a.consoles, Stderr: true}, a.Console.Err.Plain()}
		g.driver = &driverConsole{driver, output.NewConsole(stdout, stderr, output.Traits{}, nil), map[*rank]voices{}}
	}
	v, known := g.driver.voices[r]
	if !known {
		v = a.rankVoices(g.driver.console, r.Rank, true, true)
		g.driver.voices[r] = v
	}
	return v
}

// driverWriter never fails: what the driver is not there to take goes to the job's own output.
type driverWriter struct {
	agent    *Agent
	header   proto.Output
	fallback *output.Writer
}

func (w driverWriter) Write(text []byte) (int, error) {
	if w.agent.call(w.header, wire.Bytes(bytes.Clone(text))) != nil {
		return w.fallback.Write(text)
	}
	return len(text), nil
}
