package agent

import (
	"bytes"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// worker is a rank's part in a pool. It gets one task at a time, so that all it prints belongs to one driver. While
// tasks overlap, only the worker knows whose turn it is, and says so.
type worker struct {
	client      *localClient    // nil until it has enlisted
	tasks       []queuedTask    // it is in the first
	overlapping map[uint64]bool // by number
	dismissed   bool
	dumper      atomic.Pointer[dumper]
}

type queuedTask struct {
	number, driver uint64
	body           *wire.Blob
}

func (a *Agent) enlist(c *localClient) *member {
	m := a.memberOf(c)
	if m == nil || m.client != nil {
		return nil
	}
	m.client = c
	return m
}

func (g *group) queue(f wire.Frame, order proto.Queue) {
	for _, rank := range order.Ranks {
		if m := g.member(rank); m != nil && m.client != nil {
			m.tasks = append(m.tasks, queuedTask{f.Call, order.Driver, f.Body.Retain()})
			if len(m.tasks) == 1 {
				m.feed()
			}
		}
	}
}

func (m *member) feed() {
	task := &m.tasks[0]
	beside := len(m.overlapping) > 0
	if !beside {
		m.redirect(m.group.writersFor(task.driver, m))
	}
	m.client.link.Send(wire.Frame{Message: proto.Task{Driver: task.driver, Beside: beside}, Call: task.number, Body: task.body})
	task.body.Release()
	task.body = nil
}

func (m *member) redirect(v writers) {
	m.stdout.Redirect(v.out)
	m.stderr.Redirect(v.err)
}

// flushOutput runs off the loop.
func (m *member) flushOutput() {
	m.stdout.Flush()
	m.stderr.Flush()
}

// flushBeside is flushOutput for a result that comes while tasks overlap. If the worker has gone on with another, an
// unfinished line may be that one's. It runs off the loop.
func (m *member) flushBeside() {
	var others bool
	m.group.agent.loop.Call(func() { others = len(m.tasks)+len(m.overlapping) > 1 })
	if !others {
		m.flushOutput()
		return
	}
	m.stdout.FlushLines()
	m.stderr.FlushLines()
}

// redirectFor runs off the loop.
func (a *Agent) redirectFor(c *localClient, driver uint64) {
	var m *member
	if a.loop.Call(func() { m = a.memberOf(c) }) && m != nil {
		m.flushOutput()
		a.loop.Call(func() { m.redirect(m.group.writersFor(driver, m)) })
	}
}

func (m *member) inTask(number uint64) bool { return len(m.tasks) > 0 && m.tasks[0].number == number }

func (m *member) overlap(number uint64) {
	if !m.inTask(number) {
		return
	}
	if m.overlapping == nil {
		m.overlapping = map[uint64]bool{}
	}
	m.overlapping[number] = true
	m.nextTask()
}

func (m *member) taskDone(number uint64) {
	delete(m.overlapping, number)
	if m.inTask(number) {
		m.nextTask()
	}
	if len(m.tasks)+len(m.overlapping) == 0 || m.dismissed {
		m.redirect(m.writers)
	}
}

func (m *member) nextTask() {
	m.tasks = slices.Delete(m.tasks, 0, 1)
	if len(m.tasks) > 0 && !m.dismissed {
		m.feed()
	}
}

func (m *member) dropTasks() {
	for _, task := range m.tasks {
		task.body.Release()
	}
	m.tasks, m.overlapping = nil, nil
}

// hungUp deals with a worker whose connection has ended. It is usually exiting; if not, it could never answer.
func (m *member) hungUp() {
	g := m.group
	g.agent.loop.After(g.agent.Spec.FailGrace, func() {
		if m.ended.IsZero() && !m.dismissed {
			g.signal(syscall.SIGKILL, m.Rank)
		}
	})
}

// dismiss hangs up on the workers, which is an idle one's cue to exit in the ordinary way.
func (g *group) dismiss(grace time.Duration) {
	if g == nil {
		return
	}
	g.killAt = time.Now().Add(grace)
	g.cancel(syscall.SIGTERM)
	var busy []int
	for _, m := range g.members {
		m.dismissed, m.Stopped = true, m.Stopped || m.ended.IsZero()
		if m.client != nil {
			m.client.link.Close()
		}
		if m.client == nil || len(m.tasks)+len(m.overlapping) > 0 {
			busy = append(busy, m.Rank)
		}
	}
	if busy != nil {
		g.signal(syscall.SIGTERM, busy...)
	}
}

// driverConsole shows what tasks print at the driver that sent them.
type driverConsole struct {
	driver  uint64
	console *output.Console
	writers map[*member]writers
}

func (g *group) writersFor(driver uint64, m *member) writers {
	a := g.agent
	if g.driver == nil || g.driver.driver != driver {
		a.consoles++
		stdout := driverWriter{a, proto.Output{Driver: driver, Source: a.consoles}, a.Console.Out.Plain()}
		stderr := driverWriter{a, proto.Output{Driver: driver, Source: a.consoles, Stderr: true}, a.Console.Err.Plain()}
		g.driver = &driverConsole{driver, output.NewConsole(stdout, stderr, output.Traits{}, nil), map[*member]writers{}}
	}
	v, known := g.driver.writers[m]
	if !known {
		v = m.writersAt(g.driver.console, true, true)
		g.driver.writers[m] = v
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
