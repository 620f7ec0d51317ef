// Package proto lists the messages of muster's protocols: between the leader and its agents (agent.go), and between
// a client, such as a rank or a driver, and the leader, by way of the client's own agent (client.go, pool.go).
package proto

import (
	"net/netip"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// Besides those below, an agent sends the job's events, and the leader its actions and views, as they are.
func init() {
	wire.Register(
		Join{}, Welcome{}, Refused{}, Detach{}, StartAgent{}, AgentStarted{}, Queue{}, AbortTask{}, Batch{}, Acks{}, Flush{},
		Successors{}, Moved{}, StandBy{}, job.Check{}, job.Checked{},
		job.Exited{}, job.Raised{}, job.Cleared{}, job.Signalled{}, job.Failed{}, job.OutputLost{}, job.StopAsked{},
		job.LocalView{}, job.Signal{}, job.Dismiss{}, job.Clear{}, job.Hurry{}, job.Record{}, job.Notice{}, job.End{},
	)
}

// Join is an agent's first message. The leader answers with Welcome or Refused.
type Join struct {
	Version int
	Node    job.Node
	Addrs   []netip.Addr // all of its host's
	Launch  string       // the engine's name for this launch, if it has one

	// What the agent was told of the job, which must agree with what the leader was.
	Mode         job.Mode
	Nodes, Ranks int
	Roles        string // see job.Spec.Shape
	PerNode      string
	Spares       int

	// Held is ports of its host, by role and name, for the servers of a rank 0 that it may come to have.
	Held map[string]map[string]int `json:",omitempty"`

	Port    int            // at which it would lead, if the job can outlive its leader
	Follows job.Succession // what it last heard from a leader that it has lost

	EngineMPI bool // the engine offers the agent's child an MPI world
	Speaks    bool // it prints notices, and keeps verdicts; where an engine merges all output, only one does
	Report    bool // it wants every rank's outcome with the verdict
	OOMGroup  bool // the kernel kills it with any rank that runs out of memory
}

// Welcome admits an agent.
type Welcome struct {
	Job         string
	Host        string // the leader's
	Node        int    // the agent's number, which it may have left to the leader
	NodeTimeout time.Duration
	Term        int  // the leader's
	OOMGroup    bool // the leader's
}

// Refused turns an agent away. With Retry, it has reached the leader of another job, or of one that is ending.
type Refused struct {
	Why   string
	Retry bool
}

// Successors tells agents who leads if the leader is lost. With a Term of 0, nobody does.
type Successors struct {
	job.Succession
	Candidates []Candidate // in the order in which they are tried
	Moved      bool        // the sender had only come in place of a lost leader, whose job goes on under the one candidate
}

// Moved says where a job's leader is now. A successor sends it to the first leader's address, in place of Join, and an
// agent that has come to that address passes it on, in answer to Join.
type Moved struct {
	Launch string
	Addrs  []string
}

// Candidate is an agent that may come to lead.
type Candidate struct {
	Node  int
	Addrs []string
}

// StandBy tells a spare what a share's processes are like, so that it can do their imports ahead.
type StandBy struct{ View job.LocalView }

// Detach tells the leader that the client whose number is the frame's Client has gone. From the leader, it has the
// agent hang up on that client.
type Detach struct{}

// StartAgent has an agent start another, for an Exec. The new agent becomes its client, and is known by the
// AgentStarted that the first one sends in its name.
type (
	StartAgent   struct{ Ticket uint64 }
	AgentStarted struct{ Ticket uint64 }
)

// Queue gives a task, whose number is the frame's Call, to some of an agent's workers.
type Queue struct {
	Role   string
	Ranks  job.RankSet
	Driver uint64 // who gets what it prints
}

// AbortTask has an agent pass Over to the watchers of some ranks.
type AbortTask struct {
	Role  string
	Ranks job.RankSet
	Over  TaskOver
}

// Batch is requests of an agent's ranks, in the order in which they were made.
type Batch struct{ Requests []Batched }

// Batched is one of them. Exactly one of its pointers is set.
type Batched struct {
	Call
	Age     time.Duration `json:",omitempty"` // how long the agent has held it
	Hello   *Hello        `json:",omitempty"` // which the agent has answered
	Set     *Set          `json:",omitempty"`
	Value   []byte        `json:",omitempty"`
	Barrier *Barrier      `json:",omitempty"`
	Detach  *Detach       `json:",omitempty"`
}

// Frame is the request as it would have come alone.
func (b Batched) Frame() wire.Frame {
	f := wire.Frame{Message: Detach{}, Client: b.Client, Call: b.Number}
	switch {
	case b.Hello != nil:
		f.Message = *b.Hello
	case b.Set != nil:
		f.Message, f.Body = *b.Set, wire.Bytes(b.Value)
	case b.Barrier != nil:
		f.Message = *b.Barrier
	}
	return f
}

// Call names a request of one of an agent's clients.
type Call struct {
	Client uint32
	Number uint64 `json:",omitempty"`
}

// Acks answers some requests with OK.
type Acks struct{ Calls []Call }

// Flush tells an agent that a rank has left, so that its gang's barriers will fail: it holds no arrival back any longer.
type Flush struct{ Role string }
