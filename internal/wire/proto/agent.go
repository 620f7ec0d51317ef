// Package proto lists the messages of muster's protocols: between the leader and its agents (agent.go), and between
// a client, such as a rank or a driver, and the leader, by way of the client's own agent (client.go, pool.go).
package proto

import (
	"net/netip"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// Besides those below, an agent sends the state machine's events, and the leader its actions, as they are.
func init() {
	wire.Register(
		Join{}, Welcome{}, Refused{}, Launch{}, Detach{}, Host{}, Guest{}, Queue{},
		job.Exited{}, job.Raised{}, job.Cleared{}, job.Signalled{}, job.Failed{}, job.OutputLost{}, job.StopAsked{},
		job.StartDriver{}, job.Signal{}, job.Dismiss{}, job.Clear{}, job.Notice{}, job.End{},
	)
}

// Join is an agent's first message. The leader answers with Welcome or Refused.
type Join struct {
	Version int
	Node    job.Node
	Addrs   []netip.Addr // all of its machine's
	Launch  string       // the engine's name for this launch, if it has one

	// What the agent was told of the job, which must agree with what the leader was.
	Mode         job.Mode
	Nodes, Ranks int
	PerNode      string

	EngineMPI bool // the engine offers the agent's child an MPI world
	Speaks    bool // it prints notices; where an engine merges all output, only one does
	Report    bool // it wants every rank's outcome with the verdict
}

// Welcome admits an agent.
type Welcome struct {
	Job         string
	Host        string // the leader's
	Node        int    // the agent's number, which it may have left to the leader
	NodeTimeout time.Duration
}

// Refused turns an agent away. With Retry, it has reached the leader of another job, or of one that is ending.
type Refused struct {
	Why   string
	Retry bool
}

// Launch has an agent start its ranks. Worker is set when a pool's client named the command.
type Launch struct {
	Attempt job.Attempt
	Worker  job.Command
}

// Detach tells the leader that the client whose number is the frame's Client has gone. From the leader, it has the
// agent hang up on that client.
type Detach struct{}

// Host has an agent start another, for a job that runs in this one's places. The new agent becomes its client,
// and is known by the Guest that the host sends in its name.
type (
	Host  struct{ Ticket uint64 }
	Guest struct{ Ticket uint64 }
)

// Queue gives a task, whose number is the frame's Call, to some of an agent's workers.
type Queue struct {
	Ranks  job.RankSet
	Driver uint64 // who gets what it prints
}
