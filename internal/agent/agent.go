// Package agent supervises some of a job's ranks. It carries out the leader's actions on this machine, reports what
// happens there, and passes on the requests of the clients at its socket. It decides nothing, unless the leader is lost.
//
// All state belongs to one loop, which never blocks: whatever writes output runs on another goroutine.
package agent

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/loop"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Config is what an agent starts with, once the leader has admitted it.
type Config struct {
	Spec    job.Spec
	Node    int
	Host    string
	Leader  wire.Link
	Welcome proto.Welcome

	Env       []string // for every child: no secret, and no variable of a launch
	EngineEnv []string // the same, for ranks that keep the engine's MPI world
	EnginePMI *os.File // that world's descriptor, if it has one

	Keeper  *proc.Keeper // started ahead for the first ranks; nil if the agent has no children
	Console *output.Console
	Stdin   func() (*os.File, error) // for the one child that reads it
	Signals <-chan job.Signalled
	Trouble <-chan job.Event // failures of the console
	Files   []string         // to remove if the agent is killed

	// Owner is a client whose leaving ends the agent's part: a pool's own driver, or the rank of a Join.
	Owner wire.Link
}

// Agent is a running agent.
type Agent struct {
	Config
	loop     *loop.Loop
	listener net.Listener
	socket   string
	self     func() *client.Session // for the agent's own requests

	clients    map[uint32]*peer
	lastClient uint32

	ranks    *gang            // of the present attempt
	families map[*family]bool // those whose keeper lives
	driver   *family
	retained *proc.Keeper
	keepers  sync.WaitGroup
	notices  chan func()
	consoles uint64 // made for drivers so far

	waitsTold  []string
	waitToldAt time.Time

	verdict   *job.Verdict
	orphaned  bool          // the leader is lost
	suspended bool          // by Ctrl-Z
	impatient chan struct{} // closed when the user will not wait for output any longer
	hurry     func()
	toldToEnd bool // belongs to followSignals
}

func newAgent(config Config) *Agent {
	a := &Agent{
		Config: config, loop: loop.New(), clients: map[uint32]*peer{}, families: map[*family]bool{},
		notices: make(chan func(), 1024), impatient: make(chan struct{}),
	}
	a.hurry = sync.OnceFunc(func() { close(a.impatient) })
	a.self = sync.OnceValue(func() *client.Session { return a.session(job.Nobody, 0) })
	return a
}

// New makes an agent, which listens on its socket from now on.
func New(config Config) (*Agent, error) {
	a := newAgent(config)
	var err error
	if a.socket, err = state.SocketPath(config.Welcome.Job, config.Node); err != nil {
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

// Run returns the verdict once the job has ended and no child is left. Then call Close.
func (a *Agent) Run() job.Verdict {
	go a.accept()
	go a.followLeader()
	go a.followSignals()
	if a.Owner != nil {
		go a.serveClient(a.Owner, 0, a.ownerLeft)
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
	a.Patiently(func() { <-said })
	return *a.verdict
}

// Patiently runs f, which writes output, and waits for it unless the user has asked for the end of the job and the
// grace is over.
func (a *Agent) Patiently(f func()) {
	done := make(chan struct{})
	go func() { defer close(done); f() }()
	select {
	case <-done:
	case <-a.impatient:
		select {
		case <-done:
		case <-time.After(time.Second):
		}
	}
}

func (a *Agent) hurried() bool {
	select {
	case <-a.impatient:
		return true
	default:
		return false
	}
}

// Close removes the agent's files, and hangs up on the leader and the clients, which tells them that the job is gone.
func (a *Agent) Close() {
	a.listener.Close()
	for _, path := range a.Files {
		os.RemoveAll(path)
	}
	if a.retain(nil); len(a.families) == 0 { // else one is stuck
		a.keepers.Wait()
	}
	links := []wire.Link{a.Leader}
	for _, p := range a.clients {
		p.link.Send(wire.Frame{Message: a.lastWord()})
		links = append(links, p.link)
	}
	for _, link := range links {
		link.Close()
	}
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

// lastWord tells a client why its requests will get no reply.
func (a *Agent) lastWord() proto.Error {
	if a.orphaned {
		return proto.Orphaned(*a.verdict)
	}
	return proto.Ended(*a.verdict)
}

func (a *Agent) tell(message any) { a.Leader.Send(wire.Frame{Message: message}) }

func (a *Agent) notice(format string, args ...any) {
	a.tell(job.Notice{Lines: []string{fmt.Sprintf(format, args...)}})
}

func (a *Agent) fail(err error) {
	a.tell(job.Fail(job.ExitInternal, err.Error()))
}

func (a *Agent) followLeader() {
	err := wire.Serve(a.Leader, func(f wire.Frame) { a.loop.Post(func() { a.fromLeader(f) }) })
	a.loop.Post(func() { a.leaderLost(err) })
}

func (a *Agent) fromLeader(f wire.Frame) {
	defer f.Body.Release()
	if f.Client != 0 {
		a.toClient(f)
		return
	}
	switch m := f.Message.(type) {
	case proto.Launch:
		a.launch(m)
	case job.StartDriver:
		a.startDriver(m.Epilogue)
	case proto.Host:
		a.host(m.Ticket)
	case proto.Queue:
		a.ranks.queue(f, m)
	case job.Signal:
		if m.Driver {
			a.driver.signal(m.Signal)
		} else {
			a.ranks.signal(m.Signal)
		}
	case job.Dismiss:
		a.ranks.dismiss()
	case job.Clear:
		a.clear(m.LastWords)
	case job.Notice:
		a.say(func() { a.Console.Say(m.Lines...) })
	case proto.Progress:
		a.showProgress(m)
	case proto.Probe:
		a.probe(f.Call, m)
	case job.End:
		a.end(m.Verdict, syscall.SIGKILL)
	}
}

func (a *Agent) leaderLost(err error) {
	if a.verdict != nil {
		return
	}
	a.orphaned = true
	v := job.LeaderLostVerdict(a.Welcome.Host, wire.Why(err))
	a.end(v, syscall.SIGTERM)
	a.loop.After(a.Spec.FailGrace, func() { a.signalAll(syscall.SIGKILL) })
	for _, p := range a.clients { // else a rank that waits for the leader could not use its grace
		p.link.Send(wire.Frame{Message: a.lastWord()})
		p.link.Close()
	}
}

// end leaves the job. After an orderly end, the only children left are those of a guest.
func (a *Agent) end(v job.Verdict, signal syscall.Signal) {
	a.verdict = &v
	if a.Keeper != nil {
		a.newFamily(nil)
	}
	a.signalAll(signal)
	for f := range a.families {
		f.finishWhenEmpty()
	}
	a.loop.After(a.Spec.FailGrace+time.Minute, a.loop.Stop)
	a.stopIfOver()
}

func (a *Agent) signalAll(signal syscall.Signal) {
	for f := range a.families {
		f.signal(signal)
	}
}

func (a *Agent) stopIfOver() {
	if a.verdict != nil && len(a.families) == 0 {
		a.loop.Stop()
	}
}

func (a *Agent) ownerLeft() {
	if a.Spec.Mode == job.Join {
		a.tell(job.Exited{Exit: job.Exit{Rank: a.Node}})
	} else {
		a.tell(job.StopAsked{Now: true})
	}
}
