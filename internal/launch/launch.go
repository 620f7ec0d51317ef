// Package launch takes a process from a job's description to its verdict: it finds the process's place among the
// agents, starts or finds the leader, and runs the agent. Every command and library call that starts a job comes here.
package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/muster/muster/internal/agent"
	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/leader"
	"github.com/muster/muster/internal/observe/debuglog"
	"github.com/muster/muster/internal/observe/history"
	"github.com/muster/muster/internal/observe/monitor"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// Options is how an agent's process is connected to the world.
type Options struct {
	Spec   job.Spec
	Secret []byte // the user's, if there is one
	// Meeting, if set, replaces the engine as the way to the leader.
	Meeting Meeting

	Stdout, Stderr io.Writer
	Traits         output.Traits
	Stdin          func() (*os.File, error)
	Signals        <-chan job.Signalled
	// Orders are for the leader's state machine. Until there is a leader, a job.Failed ends the wait for one.
	Orders <-chan job.Event
	// Conclude gets the verdict, and the job's id if it came to have one. It is not called where another agent speaks
	// for this one.
	Conclude Conclusion

	Owner wire.Link // see agent.Config
}

func (o Options) startsProcesses() bool { return o.Spec.Gang().Kind != job.External }

// launcher is one run of Run.
type launcher struct {
	Options
	place   place
	console *output.Console
	trouble chan job.Event
	keeper  *proc.Keeper
	log     *slog.Logger

	jobID     string
	history   *history.Writer
	attempts  []job.Verdict  // that ended under leaders which are lost
	follows   job.Succession // what the last of those said
	standby   net.Listener   // at which this agent would lead
	forwarder net.Listener   // at the first leader's address, if this agent has come in its place

	held map[string]map[string]int // see proto.Join

	outputAtRisk bool // we have printed the verdict on an agent that may have been killed
}

// deliveryTime is how long an engine that drops output gets to bring the verdict to the user. It acknowledges nothing.
const deliveryTime = time.Second

// Run returns when the job has ended, and nothing of it is left on this host.
func Run(ctx context.Context, options Options) job.Verdict {
	l := &launcher{Options: options, trouble: make(chan job.Event, 2)}
	l.console = output.NewConsole(l.Stdout, l.Stderr, l.Traits, l.consoleFailed)
	v, err := l.run(ctx)
	if err != nil {
		v = failure(err)
		l.Conclude(l.concludedJob(), v, l.console)
		if l.keeper != nil {
			l.keeper.Finish()
			l.keeper.Follow(func(any) {})
		}
	}
	if l.outputAtRisk {
		time.Sleep(deliveryTime)
	}
	return v
}

func (l *launcher) run(ctx context.Context) (v job.Verdict, err error) {
	if l.startsProcesses() { // first, so that the keeper starts up while we do
		if err := host.CheckLimits(); err != nil {
			return v, err
		}
		sealEngine()
		if l.keeper, err = proc.NewKeeper(); err != nil {
			return v, err
		}
	}
	if l.place, err = locate(&l.Options); err != nil {
		return v, usageError{err}
	}
	defer l.place.meeting.Close()
	if l.place.fakeTerminal {
		l.console = output.NewConsole(l.Stdout, l.Stderr, output.Traits{}, l.consoleFailed)
	}

	var releasePorts, flushLog func()
	l.held, releasePorts, err = framework.HoldPorts(l.Spec)
	defer releasePorts()
	if err != nil {
		return v, err
	}
	if l.log, flushLog, err = debuglog.New(l.console.Say); err != nil {
		return v, usageError{err}
	}
	defer flushLog()

	var server *monitor.Server
	if l.Spec.HTTP != "" {
		server, err = monitor.Listen(l.Spec.HTTP, l.place.node.Index == 0)
		if err == nil {
			defer server.Close()
		} else if l.Spec.Nodes == 1 || !errors.Is(err, syscall.EADDRINUSE) { // else another agent here has the port
			return v, err
		}
	}

	defer func() {
		for _, listener := range []net.Listener{l.standby, l.forwarder} {
			if listener != nil {
				listener.Close()
			}
		}
	}()
	var from leader.Predecessor
	for meet := l.meet; meet != nil && err == nil; {
		var m membership
		if m, err = l.admitted(ctx, meet); err != nil {
			m.close()
			break
		}
		var next proto.Successors
		v, next, from.Exited, err = l.runAgent(m, server)
		meet, from.Succession, from.Cause = nil, next.Succession, v
		if next.Term > 0 {
			meet = func(ctx context.Context) (membership, error) { return l.failOver(ctx, m, next, from) }
		}
	}
	if err != nil {
		v = failure(err)
		v.Attempts = l.attempts
		l.history.End(v, true)
		l.history.Wait()
		return v, verdictError(v)
	}
	return v, nil
}

// admitted runs meet, which a signal or an order to end the job cuts short.
func (l *launcher) admitted(ctx context.Context, meet func(context.Context) (membership, error)) (membership, error) {
	ctx, stopWatching := l.cancelOnEnd(ctx)
	m, err := meet(ctx)
	interrupted := stopWatching()
	if err != nil {
		return m, cmp.Or(interrupted, err)
	}
	if interrupted != nil { // too late to leave quietly, so the whole job ends in the same way
		end := failure(interrupted)
		m.link.Send(wire.Frame{Message: job.Failed{ExitCode: end.ExitCode, Reason: end.Reason, Message: end.Lines[0]}})
	}
	return m, nil
}

// runAgent runs the agent for as long as one leader lasts. Unless another may follow, it concludes the job.
func (l *launcher) runAgent(m membership, server *monitor.Server) (v job.Verdict, next proto.Successors, leaderExited bool, err error) {
	defer m.close()
	l.place.node.Index, l.jobID = m.welcome.Node, m.welcome.Job
	if l.history == nil || m.leader != nil {
		l.history = l.beginHistory(m)
		l.history.SetAttempts(l.attempts)
	}
	a, err := agent.New(agent.Config{
		Spec: l.Spec, Node: l.place.node.Index, Host: l.place.node.Host, Leader: m.link, Welcome: m.welcome,
		Speaks: l.place.speaks, Log: l.log, History: l.history, Attempts: l.attempts,
		Env: l.place.env, EngineEnv: l.place.engineEnv, EnginePMI: l.place.enginePMI, OwnGPUs: l.place.ownGPUs,
		Keeper: l.keeper, Console: l.console, Stdin: l.Stdin,
		Signals: l.Signals, Trouble: l.trouble, Orders: l.Orders, Files: l.place.meeting.Files(), Owner: l.Owner,
	})
	if err != nil {
		return v, next, false, err
	}
	defer a.Close()
	l.keeper = nil
	if server != nil {
		server.Attach(a.Socket())
	}
	if l.place.node.Index == 0 {
		defer l.publish(m, a.Socket())()
	}
	for _, warning := range l.place.warnings {
		l.console.Say(warning)
	}

	v = a.Run()
	next, leaderExited = a.Successors()
	if next.Term > 0 {
		l.attempts = v.Attempts
		return v, next, leaderExited, nil
	}
	l.history.Wait() // first, since an engine may kill us once the verdict is out
	if l.place.speaks || a.Orphaned() || l.Meeting != nil {
		a.UnlessHurried(func() { l.Conclude(m.welcome.Job, v, l.console) })
		l.outputAtRisk = l.place.dropsOutput && v.ExitCode == job.ExitInternal
	}
	return v, next, false, nil
}

// concludedJob is the id of a job that has run, for a verdict that no agent gave.
func (l *launcher) concludedJob() string {
	if l.follows.Term == 0 {
		return ""
	}
	return l.jobID
}

func (l *launcher) consoleFailed(name string, err error) {
	if errors.Is(err, syscall.EPIPE) {
		l.trouble <- job.Signalled{Signal: syscall.SIGPIPE}
		return
	}
	if path, ok := errors.AsType[*os.PathError](err); ok {
		err = path.Err
	}
	l.trouble <- job.OutputLost{Message: fmt.Sprintf("cannot write to %s: %v", name, err)}
}

type (
	usageError   struct{ error }
	timeoutError struct{ error }
	verdictError job.Verdict
)

func (v verdictError) Error() string { return v.Lines[0] }

func failure(err error) job.Verdict {
	if v, ok := errors.AsType[verdictError](err); ok {
		return job.Verdict(v)
	}
	if _, ok := errors.AsType[usageError](err); ok {
		return job.Failure(job.ExitUsage, err)
	}
	if _, ok := errors.AsType[timeoutError](err); ok {
		return job.Failure(job.ExitTimeout, err)
	}
	return job.Failure(job.ExitInternal, err)
}

// cancelOnEnd returns a context that a signal or an order to end the job cancels, until stop is called. stop returns
// the verdict of that.
func (l *launcher) cancelOnEnd(ctx context.Context) (_ context.Context, stop func() error) {
	ctx, cancel := context.WithCancel(ctx)
	result := make(chan error, 1)
	go func() {
		defer cancel()
		for {
			select {
			case s := <-l.Signals:
				if ends(s.Signal) {
					result <- verdictError(diagnose.Signalled(s.Signal))
					return
				}
				if s.Signal == syscall.SIGTSTP {
					syscall.Kill(os.Getpid(), syscall.SIGSTOP)
				}
			case order := <-l.Orders:
				if f, failed := order.(job.Failed); failed {
					result <- verdictError{ExitCode: f.ExitCode, Reason: f.Reason, Lines: []string{f.Message}}
					return
				}
			case <-ctx.Done():
				result <- nil
				return
			}
		}
	}()
	return ctx, func() error { cancel(); return <-result }
}
