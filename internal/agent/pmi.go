package agent

import (
	"context"
	"fmt"
	"os"
	"sync"
	"syscall"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/pmi"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// mpiState is what a rank's use of PMI says about its exit.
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

func (g *group) pmiName() string {
	return fmt.Sprintf("muster_%s_%d%s", g.agent.Welcome.Job, g.firstAttempt, job.Shown(g.role.Name))
}

// openPMI appends the rank's PMI_FD to files: the engine's, or one that we serve.
func (m *member) openPMI(files *[]*os.File) error {
	g := m.group
	if g.view.EngineMPI {
		file, err := proc.Dup(g.agent.EnginePMI)
		if err == nil {
			*files = append(*files, file)
		}
		return err
	}
	ours, theirs, err := wire.SocketPair()
	if err != nil {
		return fmt.Errorf("starting rank %d: %w; raise the hard limit on open files (ulimit -Hn)", m.Rank, err)
	}
	*files = append(*files, theirs)
	world := pmi.Job{Name: g.pmiName(), Size: g.view.Size, Mapping: g.view.Mapping}
	go func() {
		defer ours.Close()
		backend := &pmiBackend{rank: m}
		pmi.Serve(ours, world, backend)
		if backend.session != nil {
			backend.session.Close()
		}
	}()
	return nil
}

// pmiBackend turns a rank's PMI requests into requests to the leader.
type pmiBackend struct {
	rank    *member
	session *client.Session // made on first use, as most ranks never speak PMI
}

func (b *pmiBackend) store() client.Store {
	if b.session == nil {
		b.session = b.rank.group.agent.session(b.rank.Process)
	}
	return client.Store{Session: b.session, Space: proto.PMISpace}
}

func (b *pmiBackend) setInside(inside bool) {
	b.rank.mpi.Lock()
	defer b.rank.mpi.Unlock()
	b.rank.mpi.inside = inside
}

// Init enters a barrier, because MPICH on one host has none of PMI's in MPI_Init, and would wait for ever, in
// shared memory, for a rank that has left without calling it. The barrier is not waited for, as ranks may
// initialise at different times: it is there for the leader to see who is needed.
func (b *pmiBackend) Init() {
	b.setInside(true)
	g := b.rank.group
	g.agent.loop.Call(func() {
		if g.keeper != nil { // only now, since the search costs as much as /dev/shm has files
			g.keeper.RemoveLeftovers(pmi.SharedMemory(g.pmiName()))
		}
	})
	s := b.store().Session
	s.Send(wire.Frame{Message: proto.Barrier{Space: proto.InitSpace}, Call: s.Expect(func(wire.Frame) bool { return true })})
}

func (b *pmiBackend) Finalize() { b.setInside(false) }

func (b *pmiBackend) Put(key, value string) error {
	return b.store().Set(context.Background(), key, []byte(value))
}

func (b *pmiBackend) Get(key string) (string, bool) {
	value, err := b.store().GetNow(context.Background(), key)
	return string(value), err == nil
}

func (b *pmiBackend) Barrier() error { return b.store().Barrier(context.Background()) }

func (b *pmiBackend) Abort(exitCode int, _ string) { // MPICH has printed the message
	m := b.rank
	m.mpi.Lock()
	m.mpi.abortCode = max(1, exitCode&0xff)
	m.mpi.Unlock()
	m.group.agent.loop.Post(func() { m.group.signal(syscall.SIGKILL, m.Rank) })
}
