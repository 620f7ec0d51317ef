package ssh

import (
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/loop"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// slowStart is how long hosts may take to start their agents before the user is told.
const slowStart = 5 * time.Second

// A route leads to a node where an agent can run.
type route struct {
	connect func() (*wire.Conn, error) // starts the agent
	explain func(error) string         // says why that failed, or why the link ended early
}

// launcher is the user's end of a job. It turns what happens into its supervisor's events, and carries out the actions.
type launcher struct {
	supervisor
	conns   map[int]*wire.Conn // by node
	loop    *loop.Loop
	console *output.Console
	secret  []byte
}

func newLauncher(spec job.Spec, setting job.Command) *launcher {
	l := &launcher{conns: map[int]*wire.Conn{}, loop: loop.New(), secret: state.NewSecret()}
	l.brief = brief{wire.Version, spec, setting, output.StdTraits()}
	l.console = output.NewConsole(os.Stdout, os.Stderr, l.brief.Traits, func(name string, err error) {
		l.post(outputFailed{fmt.Errorf("cannot write to %s: %w", name, err)})
	})
	signals := launch.Signals()
	go func() {
		for s := range signals {
			l.post(s)
		}
	}()
	return l
}

// add starts an agent on one more node. It comes before run.
func (l *launcher) add(name string, slots int, r route) {
	go l.follow(len(l.nodes), name, r)
	l.nodes = append(l.nodes, node{name: name, slots: slots})
}

// run returns the job's id and its verdict, and hangs up on any agent that is left.
func (l *launcher) run() (string, job.Verdict) {
	l.perform(setTimer{0, leaseDue{}}, setTimer{slowStart, slowStartDue{}}, setTimer{l.brief.Spec.StartTimeout, startTimeoutDue{}})
	l.loop.Run()
	for _, conn := range l.conns {
		conn.Close()
	}
	return l.outcome.Job, l.verdict()
}

func (l *launcher) post(event any) { l.loop.Post(func() { l.perform(l.step(event)...) }) }

func (l *launcher) perform(actions ...any) {
	for _, action := range actions {
		switch a := action.(type) {
		case send:
			f := wire.Frame{Message: a.message}
			if _, isBrief := a.message.(brief); isBrief {
				f.Body = wire.Bytes(l.secret)
			}
			l.conns[a.node].Send(f)
		case setTimer:
			time.AfterFunc(a.after, func() { l.post(a.event) })
		case say:
			go l.console.Say(a.line)
		case suspendSelf: // after what was sent has left
			l.loop.After(100*time.Millisecond, func() { syscall.Kill(os.Getpid(), syscall.SIGSTOP) })
		case exit:
			l.loop.Stop()
		}
	}
}

// follow runs one host's link.
func (l *launcher) follow(index int, name string, r route) {
	conn, err := r.connect()
	if err != nil {
		l.post(lost(index, "cannot start an agent on %s: %s", name, r.explain(err)))
		return
	}
	l.loop.Post(func() { l.conns[index] = conn; l.perform(l.step(connected{index})...) })
	// Printing has a goroutine of its own, so that a slow reader does not make the agent seem silent.
	texts := make(chan wire.Frame, window)
	go func() { l.print(conn, texts); l.post(drained{index}) }()
	defer close(texts)
	defer conn.Close()
	for {
		f, err := conn.Receive()
		if err != nil {
			l.post(lost(index, "lost node %d (%s): %s", index, name, r.explain(err)))
			return
		}
		switch m := f.Message.(type) {
		case proto.Output:
			texts <- f
		case leaderAt:
			l.post(m)
		case wantInput:
			go sendInput(conn)
		case concluded:
			l.post(finished{index, m})
			return
		}
	}
}

func lost(node int, format string, args ...any) finished {
	v := job.Verdict{ExitCode: job.ExitInternal, Reason: job.ReasonNodeLost, Lines: []string{fmt.Sprintf(format, args...)}}
	return finished{node, concluded{Verdict: v}}
}

func (l *launcher) print(conn *wire.Conn, texts <-chan wire.Frame) {
	stdout, stderr := l.console.Out.Plain(), l.console.Err.Plain()
	defer stdout.ReleaseLine()
	defer stderr.ReleaseLine()
	for f := range texts {
		text, _ := f.Body.Read()
		f.Body.Release()
		if f.Message.(proto.Output).Stderr {
			stderr.Write(text)
		} else {
			stdout.Write(text)
		}
		conn.Send(wire.Frame{Message: proto.OK{}})
	}
}

// sendInput leaves a terminal alone while we are in its background.
func sendInput(conn *wire.Conn) {
	data, n := make([]byte, 32<<10), 0
	if !proc.StdinInBackground() {
		n, _ = os.Stdin.Read(data)
	}
	conn.Send(wire.Frame{Message: input{}, Body: wire.Bytes(data[:n])})
}
