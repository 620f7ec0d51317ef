package ssh

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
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

const (
	// patience is how long hosts may take to start their agents before the user is told.
	patience = 5 * time.Second
	// lastWordTime is how long agents get to report once their ranks have been killed.
	lastWordTime = 2 * time.Second
)

// A route leads to a place where an agent can run.
type route interface {
	// connect starts the agent, and returns the link to it.
	connect() (*wire.Conn, error)
	// explain says why that failed, or why the link ended early.
	explain(error) string
}

type node struct {
	route
	name  string
	slots int

	conn  *wire.Conn // nil until its agent runs
	ended bool
}

// launcher is the user's end of a job. It decides as little as it can: it tells the agents of whatever goes wrong
// on its side, and waits until each has given its verdict or is lost.
type launcher struct {
	spec    job.Spec
	setting job.Command
	hosts   []*node
	loop    *loop.Loop
	console *output.Console
	traits  output.Traits
	secret  []byte

	leader     *leaderAt
	outcome    concluded    // the leader's
	failure    *job.Verdict // the first that we knew of
	lostOutput error
}

func newLauncher(spec job.Spec, setting job.Command) *launcher {
	l := &launcher{spec: spec, setting: setting, loop: loop.New(), traits: output.StdTraits(), secret: state.NewSecret()}
	l.console = output.NewConsole(os.Stdout, os.Stderr, l.traits, func(name string, err error) {
		l.loop.Post(func() {
			if errors.Is(err, syscall.EPIPE) {
				l.signal(job.Signalled{Signal: syscall.SIGPIPE})
			} else {
				l.lostOutput = fmt.Errorf("the job succeeded, but some of its output is lost: cannot write to %s: %w", name, err)
			}
		})
	})
	return l
}

// run returns the job's id and its verdict, and hangs up on any agent that is left.
func (l *launcher) run() (string, job.Verdict) {
	signals := launch.Signals()
	go func() {
		for s := range signals {
			l.loop.Post(func() { l.signal(s) })
		}
	}()
	for index, h := range l.hosts {
		go l.follow(index, h)
	}
	l.loop.After(l.spec.StartTimeout, l.giveUpOnSilentHosts)
	l.loop.After(patience, l.reportSilentHosts)
	l.renewLeases()
	l.loop.Run()
	for _, h := range l.hosts {
		if h.conn != nil {
			h.conn.Close()
		}
	}
	switch {
	case l.outcome.Verdict.ExitCode != 0:
	case l.failure != nil:
		l.outcome.Verdict = *l.failure
	case l.lostOutput != nil:
		l.outcome.Verdict = job.Failure(job.ExitInternal, l.lostOutput)
	}
	return l.outcome.Job, l.outcome.Verdict
}

func (l *launcher) renewLeases() {
	l.broadcast(lease{})
	l.loop.After(l.spec.NodeTimeout/renewals, l.renewLeases)
}

// follow runs one host's link.
func (l *launcher) follow(index int, h *node) {
	conn, err := h.connect()
	if err != nil {
		v := nodeLost("cannot start an agent on %s: %s", h.name, h.explain(err))
		l.loop.Post(func() { l.fail(v) })
		return
	}
	l.loop.Post(func() { l.connected(index, h, conn) })
	// Printing has a goroutine of its own, so that a slow reader does not make the agent seem silent.
	texts, printed := make(chan wire.Frame, window), make(chan struct{})
	go func() { defer close(printed); l.print(conn, texts) }()
	var last *concluded
	for last == nil && err == nil {
		var f wire.Frame
		switch f, err = conn.Receive(); m := f.Message.(type) {
		case proto.Output:
			texts <- f
		case concluded:
			last = &m
		case leaderAt:
			l.loop.Post(func() { l.leader = &m; l.broadcast(m) })
		case wantInput:
			go sendInput(conn)
		}
	}
	conn.Close()
	if last == nil {
		last = &concluded{Verdict: nodeLost("lost node %d (%s): %s", index, h.name, h.explain(err))}
	}
	l.loop.Post(func() { l.concluded(index, *last) })
	close(texts)
	<-printed
	l.loop.Post(func() { l.ended(h) })
}

func nodeLost(format string, args ...any) job.Verdict {
	return job.Verdict{ExitCode: job.ExitInternal, Reason: job.ReasonNodeLost, Lines: []string{fmt.Sprintf(format, args...)}}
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

func (l *launcher) connected(index int, h *node, conn *wire.Conn) {
	if h.conn = conn; h.ended {
		conn.Close()
		return
	}
	spec := l.spec
	spec.Nodes, spec.NodeRank, spec.Slots = len(l.hosts), index, h.slots
	conn.Send(wire.Frame{Message: brief{wire.Version, spec, l.setting, l.traits}, Body: wire.Bytes(l.secret)})
	if l.leader != nil {
		conn.Send(wire.Frame{Message: *l.leader})
	}
}

func (l *launcher) broadcast(message any) {
	for _, h := range l.hosts {
		if h.conn != nil {
			h.conn.Send(wire.Frame{Message: message})
		}
	}
}

func (l *launcher) signal(s job.Signalled) {
	switch s.Signal {
	case syscall.SIGTSTP:
		l.broadcast(job.Signalled{Signal: syscall.SIGSTOP})
		l.loop.After(100*time.Millisecond, func() { syscall.Kill(os.Getpid(), syscall.SIGSTOP) })
		return
	case syscall.SIGCONT, syscall.SIGUSR1, syscall.SIGUSR2:
	default:
		grace := l.spec.Grace + l.spec.FailGrace
		if s.Again {
			grace = 0
		}
		// Neither a frozen host nor a reader that takes no more output may keep the user waiting.
		l.loop.After(grace+lastWordTime, func() { l.fail(job.SignalVerdict(s.Signal)); l.loop.Stop() })
		if slices.ContainsFunc(l.hosts, (*node).unreached) {
			l.fail(job.SignalVerdict(s.Signal))
		}
	}
	l.broadcast(s)
}

func (h *node) unreached() bool { return h.conn == nil && !h.ended }

func (l *launcher) concluded(index int, c concluded) {
	if index == 0 && c.Job != "" {
		l.outcome = c
	}
	if c.Verdict.ExitCode != 0 {
		l.fail(c.Verdict)
	}
}

// fail ends the job, if it is not ending already: the leader keeps to the first cause that it has heard of.
func (l *launcher) fail(v job.Verdict) {
	if l.failure != nil {
		return
	}
	l.failure = &v
	l.broadcast(job.Failed{ExitCode: v.ExitCode, Reason: v.Reason, Message: v.Lines[0]})
	for _, h := range l.hosts {
		if h.unreached() {
			l.ended(h)
		}
	}
}

func (l *launcher) ended(h *node) {
	h.ended = true
	if !slices.ContainsFunc(l.hosts, func(h *node) bool { return !h.ended }) {
		l.loop.Stop()
	}
}

func (l *launcher) giveUpOnSilentHosts() {
	if silent := l.unreached(); silent != "" {
		l.fail(job.Failure(job.ExitTimeout, fmt.Errorf("gave up after %s: %s", l.spec.StartTimeout, silent)))
	}
}

func (l *launcher) reportSilentHosts() {
	if silent := l.unreached(); silent != "" {
		go l.console.Say("waiting: " + silent)
	}
}

// unreached names the hosts that have yet to start their agents, if there are any.
func (l *launcher) unreached() string {
	const most = 8
	var names []string
	for _, h := range l.hosts {
		if h.unreached() {
			names = append(names, h.name)
		}
	}
	if len(names) == 0 {
		return ""
	}
	if len(names) > most {
		names = append(names[:most], fmt.Sprintf("and %d more", len(names)-most))
	}
	return "no agent has started on " + strings.Join(names, ", ")
}
