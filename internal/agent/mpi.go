package agent

import (
	"context"
	"fmt"
	"sync"
	"syscall"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// This file has what MPI's two protocols share: PMI-1 (pmi.go) and PMIx (pmix.go). A rank is offered both.

// mpiState is what a rank's use of MPI says about its exit.
type mpiState struct {
	sync.Mutex
	inside    bool // between init and finalize
	abortCode int
}

func (s *mpiState) amend(exit *job.Exit) {
	s.Lock()
	defer s.Unlock()
	exit.Unfinalized = s.inside
	if s.abortCode != 0 {
		exit.Aborted, exit.Code, exit.Signal, exit.Stopped = true, s.abortCode, 0, false
	}
}

// abortStatus is never that of a success.
func abortStatus(code int) int { return max(1, code&0xff) }

// mpiClient turns a rank's requests into requests to the leader.
type mpiClient struct {
	rank    *member
	session *client.Session
}

// open is left until the first request, as most ranks never make one.
func (c *mpiClient) open() *client.Session {
	if c.session == nil {
		c.session = c.rank.group.agent.session(c.rank.Process)
	}
	return c.session
}

func (c *mpiClient) Close() {
	if c.session != nil {
		c.session.Close()
	}
}

func (c *mpiClient) store() client.Store {
	return client.Store{Session: c.open(), Space: proto.PMISpace}
}

// ask returns the body of a request's reply.
func (c *mpiClient) ask(ctx context.Context, request any, body []byte) ([]byte, error) {
	f, err := c.open().Call(ctx, request, wire.Bytes(body))
	defer f.Body.Release()
	if err != nil {
		return nil, err
	}
	return f.Body.Read()
}

func (c *mpiClient) setInside(inside bool) {
	c.rank.mpi.Lock()
	defer c.rank.mpi.Unlock()
	c.rank.mpi.inside = inside
}

// init enters a barrier, because MPICH on one host has none of PMI's in MPI_Init, and would wait for ever, in
// shared memory, for a rank that has left without calling it. The barrier is not waited for, as ranks may
// initialise at different times: it is there for the leader to see who is needed.
func (c *mpiClient) init(leftovers proc.Leftovers) {
	c.setInside(true)
	c.removeAtEnd(leftovers) // only now, since a search costs as much as /dev/shm has files
	s := c.open()
	s.Send(wire.Frame{Message: proto.Barrier{Space: proto.InitSpace}, Call: s.Expect(func(wire.Frame) bool { return true })})
}

func (c *mpiClient) removeAtEnd(leftovers proc.Leftovers) {
	g := c.rank.group
	g.agent.loop.Call(func() {
		if g.keeper != nil {
			g.keeper.RemoveLeftovers(leftovers)
		}
	})
}

func (c *mpiClient) Finalize() { c.setInside(false) }

func (c *mpiClient) abort(exitCode int) {
	m := c.rank
	m.mpi.Lock()
	m.mpi.abortCode = abortStatus(exitCode)
	m.mpi.Unlock()
	m.group.agent.loop.Post(func() { m.group.signal(syscall.SIGKILL, m.Rank) })
}

func (c *mpiClient) spawn(ctx context.Context, request proto.Spawn) (job.MPIWorld, error) {
	world, err := client.Ask[job.MPIWorld](ctx, c.open(), request)
	if err != nil && ctx.Err() == nil {
		c.Notice(fmt.Errorf("MPI_Comm_spawn: %w", err))
	}
	return world, err
}

func (c *mpiClient) Notice(err error) {
	c.rank.group.agent.notice("%s: %s", c.rank.Name(), printable.Line(err.Error()))
}
