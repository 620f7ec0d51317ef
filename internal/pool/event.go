package pool

import (
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// Client is the leader's number for a connection: a driver's, a worker's or an agent's own.
type Client uint64

// Body stands for the bytes that came with a request, which the machine never looks at. It gives each one that is
// not nil back in exactly one Free, after the last action that uses it.
type Body any

// These are the machine's own events. It also takes job.Tick, and the actions that the job's machine has for the
// pool's role: job.Planned, Start, Serving, Died, Broken, Drain, Clear and End.
type (
	// Request: a client has sent one of the pool's messages, or has cancelled one.
	Request struct {
		From    Client
		Process job.Process // the client's, whose Rank is job.Nobody unless it is a worker
		Call    uint64
		Message any
		Body    Body
	}
	// Detached: a client has gone.
	Detached struct{ Client Client }
)

// An Action is something that the machine wants done.
type Action interface{ action() }

type (
	// Send a message to a client, if that is still there.
	Send struct {
		To      Client
		Call    uint64
		Message any
		Body    Body
	}
	// Assign a task to the workers of some ranks, who all get one body.
	Assign struct {
		Task   uint64
		Driver Client
		Ranks  job.RankSet
		Body   Body
	}
	// Free a body.
	Free struct{ Body Body }
	// Abort tells the ranks that are still in a task that it is over.
	Abort struct {
		Ranks job.RankSet
		Over  proto.TaskOver
	}
	// FailBarrier releases the ranks that wait in a barrier of a task, which can no longer be complete.
	FailBarrier struct {
		Task uint64
		Why  proto.Error
	}
	// Finished: a rank has come out of a task, with an Error if that is the task's first failure.
	Finished struct {
		Rank  int
		Name  string
		Began time.Time
		Error string
	}
	// Overlapped: a rank has turned to its next task, and so left the collectives of one that goes on.
	Overlapped struct{}
	// Tell the job's machine.
	Tell struct{ Event job.Event }
)

func (Send) action()        {}
func (Assign) action()      {}
func (Free) action()        {}
func (Abort) action()       {}
func (FailBarrier) action() {}
func (Finished) action()    {}
func (Overlapped) action()  {}
func (Tell) action()        {}
