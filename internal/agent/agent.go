// Package agent supervises some of a job's processes. It carries out the leader's actions on this host, reports what
// happens there, and serves the clients at its socket. It decides nothing, unless the leader is lost.
//
// All state belongs to one loop, which never blocks: whatever touches a file or writes output runs on another goroutine.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/agent/proxy"
	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/loop"
	"github.com/muster/muster/internal/observe/history"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Config is what an agent starts with, once the leader has admitted it.
type Config struct {
	Spec     job.Spec
	Node     int
	Host     string
	Leader   wire.Link
	Welcome  proto.Welcome
	Speaks   bool // see proto.Join
	Log      *slog.Logger
	Attempts []job.Verdict // those that ended under earlier leaders
	History  *history.Writer

	Env       []string // for every child: no secret, and no variable of a launch
	EngineEnv []string // the same, for ranks that keep the engine's MPI world
	EnginePMI *os.File // that world's descriptor, if it has one
	OwnGPUs   bool     // the engine shows each agent only its own

	Keeper  *proc.Keeper // started ahead for the first processes; nil if the agent has no children
	Console *output.Console
	Stdin   func() (*os.File, error) // for the one child that reads it
	Signals <-chan job.Signalled
	Trouble <-chan job.Event // failures of the console
	Orders  <-chan job.Event // for the leader, from whoever started the agent
	Files   []string         // to remove if the agent is killed

	// Owner is a client whose leaving ends the agent's part: a pool's own driver, or an external rank.
	Owner wire.Link
}

// Agent is a running agent.
type Agent struct {
	Config
	loop     *loop.Loop
	listener net.Listener
	socket   string
	proxy    *proxy.Proxy
	clients  clients
	hooks    hooks
	pmix     pmixServer
	self     func() *client.Session // for the agent's own requests

	groups   map[string]*group // by role, until they are cleared
	trees    map[*tree]bool    // that are not cleared
	retained *proc.Keeper
	keepers  sync.WaitGroup
	fileWork sync.WaitGroup
	notices  chan func()
	consoles uint64 // made for drivers so far
	oomKills int    // the cgroup's count, less those that no rank has been blamed for yet

	warmNotes  []string
	toldOfGPUs sync.Once
	waitsTold  []string
	waitToldAt time.Time

	latest       map[string]int // each gang's attempt
	attempts     []job.Verdict  // of those that have ended
	verdict      *job.Verdict
	successors   proto.Successors // who would lead next
	leaderExited bool             // its connection was closed, rather than silent
	closed       chan struct{}    // when the agent has ended
	orphaned     bool             // the leader is lost
	suspended    bool             // by Ctrl-Z
	hurried      chan struct{}    // closed when the user will not wait for files and output any longer
	hurry        func()
	fileBlocked  atomic.Bool // one has been given up, so the next are not waited for as long
	gotEndSignal atomic.Bool
}

func newAgent(config Config) *Agent {
	a := &Agent{
		Config: config, loop: loop.New(), groups: map[string]*group{}, trees: map[*tree]bool{}, latest: map[string]int{},
		attempts: config.Attempts, closed: make(chan struct{}), notices: make(chan func(), 1024), hurried: make(chan struct{}),
	}
	a.hooks.gangs = map[string]*watchedGang{}
	a.proxy = proxy.New(a.Leader.Send, a.toClient)
	a.hurry = sync.OnceFunc(func() { close(a.hurried) })
	a.self = sync.OnceValue(func() *client.Session { return a.session(client.NoRank) })
	return a
}

// New makes an agent, which listens on its socket from now on.
func New(config Config) (*Agent, error) {
	a := newAgent(config)
	var err error
	number := config.Node
	if config.Spec.TakesLateNodes() { // an earlier agent with our number may have left its socket on this host
		number = int(rand.Int32())
	}
	if a.socket, err = state.SocketPath(config.Welcome.Job, number); err != nil {
		return nil, err
	}
	a.Files = append(a.Files, a.socket, a.scratch())
	if a.Keeper != nil { // before the socket exists, as we may be killed at any moment
		a.Keeper.SetCleanupList(a.Files)
	}
	if a.listener, err = net.Listen("unix", a.socket); err != nil {
		if a.Keeper != nil {
			a.Keeper.ClearCleanupList()
		}
		return nil, err
	}
	return a, nil
}

// Socket is where the agent's clients connect.
func (a *Agent) Socket() string { return a.socket }

// Orphaned reports, after Run, whether the verdict is the agent's own because it lost the leader.
func (a *Agent) Orphaned() bool { return a.orphaned }

// Successors says, after Run, who may lead in place of a lost leader, and whether that one was seen to exit. Without a
// Term, the job is over.
func (a *Agent) Successors() (next proto.Successors, leaderExited bool) {
	if a.gotEndSignal.Load() {
		return next, false
	}
	return a.successors, a.leaderExited
}

// Run returns the verdict once the job has ended and no child is left. Then call Close.
func (a *Agent) Run() job.Verdict {
	go a.accept()
	go a.followLeader()
	go a.followSignals()
	go a.watchMemory()
	if a.Owner != nil {
		go func() {
			a.serveClient(a.Owner, 0)
			a.ownerLeft()
		}()
	}
	said := make(chan struct{})
	go func() {
		defer close(said)
		for print := range a.notices {
			print()
		}
		a.Console.Progress("")
	}()
	a.loop.Run()
	close(a.notices)
	a.UnlessHurried(func() {
		<-said
		a.fileWork.Wait()
	})
	return *a.verdict
}

// fileTimeout is how many seconds a file may keep the agent waiting, once there is nothing else to wait for.
const fileTimeout = 30

// UnlessHurried runs f, which writes files or output, and waits for it. It gives up when the user has asked for the end
// of the job and the grace is over, or when a file has long blocked. A slow reader of the output may take its time.
func (a *Agent) UnlessHurried(f func()) {
	done := make(chan struct{})
	go func() { defer close(done); f() }()
	for blocked := 0; ; blocked++ {
		select {
		case <-done:
			return
		case <-time.After(time.Second):
		}
		switch {
		case a.isHurried():
			return
		case a.Console.Busy():
			blocked = 0
		case a.fileBlocked.Load():
			return
		case blocked >= fileTimeout:
			a.fileBlocked.Store(true)
			a.tell(job.OutputLost{Message: fmt.Sprintf("a file on %s, such as a log, has taken no write for %d seconds", a.Host, fileTimeout)})
			return
		}
	}
}

func (a *Agent) isHurried() bool {
	select {
	case <-a.hurried:
		return true
	default:
		return false
	}
}

// Close removes the agent's files, and hangs up on the leader and the clients, which tells them that the job is gone.
func (a *Agent) Close() {
	close(a.closed)
	a.listener.Close()
	a.hooks.close()
	a.pmix.close()
	for _, path := range a.Files {
		os.RemoveAll(path)
	}
	a.retain(nil)
	if len(a.trees) == 0 { // else one is stuck
		a.keepers.Wait()
	}
	links := append(a.hangUp(), a.Leader)
	a.Leader.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, link := range links {
		if conn, ok := link.(*wire.Conn); ok {
			select {
			case <-conn.Done():
			case <-ctx.Done():
			}
		}
	}
}

// hangUp tells the clients why their requests will get no reply, and returns their links.
func (a *Agent) hangUp() (links []wire.Link) {
	why := proto.Ended(*a.verdict)
	if a.orphaned {
		why = proto.LeaderLost(*a.verdict)
	}
	if a.orphaned && a.Spec.Gang().Kind == job.External { // there the leader is rank 0's own process
		why.Rank = 0
	}
	for _, c := range a.clients.close() {
		c.link.Send(wire.Frame{Message: why})
		c.link.Close()
		links = append(links, c.link)
	}
	return links
}

func (a *Agent) tell(message any) { a.Leader.Send(wire.Frame{Message: message}) }

func (a *Agent) notice(format string, args ...any) {
	a.tell(job.Notice{Lines: []string{fmt.Sprintf(format, args...)}})
}

func (a *Agent) fail(err error) { a.tell(job.Fail(job.ExitInternal, err.Error())) }

func (a *Agent) followLeader() {
	err := wire.Serve(a.Leader, func(f wire.Frame) { a.loop.Post(func() { a.fromLeader(f) }) })
	a.loop.Post(func() { a.leaderLost(err) })
}

func (a *Agent) fromLeader(f wire.Frame) {
	defer f.Body.Release()
	if a.proxy.FromLeader(f) {
		return
	}
	switch m := f.Message.(type) {
	case job.LocalView:
		a.apply(m)
	case proto.StartAgent:
		a.startAgent(m.Ticket)
	case proto.Queue:
		a.groups[m.Role].queue(f, m)
	case job.Signal:
		a.groups[m.Role].pass(m)
	case job.Dismiss:
		a.groups[m.Role].dismiss(m.Grace)
	case job.Clear:
		a.clear(m)
	case job.Check:
		a.check(m)
	case proto.StandBy:
		a.standBy(m.View)
	case proto.Successors:
		a.successors = m
	case job.Hurry:
		a.hurry()
	case job.Record:
		a.record(m.Verdict)
		a.History.SetAttempts(a.attempts)
	case job.Notice:
		a.say(func() { a.Console.Say(m.Lines...) })
	case proto.Progress:
		a.showProgress(m)
	case proto.Probe:
		a.probe(f.Call, m)
	case job.End:
		a.signalAll(syscall.SIGKILL) // only the agents of an Exec are left, unless something is stuck
		a.end(m.Verdict)
	}
}

// leaderLost ends all processes. Those that the leader had told to end keep the grace that it gave them.
func (a *Agent) leaderLost(err error) {
	if a.verdict != nil {
		return
	}
	a.orphaned, a.leaderExited = true, !errors.Is(err, wire.ErrSilent)
	for t := range a.trees {
		if t.killAt.IsZero() {
			t.stop(syscall.SIGTERM, a.Spec.FailGrace)
		}
		a.loop.After(time.Until(t.killAt), func() { t.signal(syscall.SIGKILL) })
	}
	v := diagnose.LeaderLost(a.Welcome.Host, diagnose.WhyGone(wire.Why(err), !a.leaderExited, a.Welcome.OOMGroup))
	for role, standing := range a.successors.Gangs { // a spare has had no view
		a.latest[role] = standing.Attempt
	}
	v.Attempt = -1
	if attempt, begun := a.latest[a.Spec.Gang().Name]; begun {
		v.Attempt = attempt
	}
	a.end(v)
	a.hangUp() // else a rank that waits for the leader could not use its grace
}

// end leaves the job, once all children have ended.
func (a *Agent) end(v job.Verdict) {
	a.Log.Debug("agent", "node", a.Node, "verdict", v, "orphaned", a.orphaned)
	if !a.orphaned || a.gotEndSignal.Load() {
		a.successors = proto.Successors{}
	}
	v.Attempts = a.recordLast(v)
	a.verdict = &v
	if a.successors.Term == 0 {
		a.History.End(v, a.orphaned)
	}
	if a.Keeper != nil {
		a.newTree(nil)
	}
	for t := range a.trees {
		t.finishWhenEmpty()
	}
	a.loop.After(max(a.Spec.Grace, a.Spec.FailGrace)+time.Minute, a.loop.Stop)
	a.stopIfOver()
}

func (a *Agent) signalAll(signal syscall.Signal) {
	for t := range a.trees {
		t.signal(signal)
	}
}

func (a *Agent) stopIfOver() {
	if a.verdict != nil && len(a.trees) == 0 {
		a.loop.Stop()
	}
}

func (a *Agent) ownerLeft() {
	if gang := a.Spec.Gang(); gang.Kind == job.External {
		a.proxy.Flush()
		a.tell(job.Exited{Exit: job.Exit{Process: job.Process{Role: gang.Name, Rank: a.Node}}})
	} else {
		a.tell(job.StopAsked{Now: true})
	}
}
