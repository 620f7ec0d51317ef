package agent

import (
	"context"
	"fmt"
	"os"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/pmi"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

func (g *group) pmiName() string {
	return fmt.Sprintf("muster_%s_%d", g.agent.Welcome.Job, g.view.World)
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
	world := pmi.Job{Name: g.pmiName(), Size: g.view.Size, Mapping: g.view.Mapping, App: job.AppOf(g.role.Apps, m.Rank)}
	go func() {
		defer ours.Close()
		backend := pmiBackend{&mpiClient{rank: m}, world.Name}
		defer backend.Close()
		if err := pmi.Serve(ours, world, backend); err != nil {
			backend.Notice(err)
		}
	}()
	return nil
}

// pmiBackend is a pmi.Backend.
type pmiBackend struct {
	*mpiClient
	world string
}

func (b pmiBackend) Init() { b.init(proc.Leftovers{Pattern: pmi.SharedMemory(b.world)}) }

func (b pmiBackend) Put(key, value string) error {
	return b.store().Set(context.Background(), key, []byte(value))
}

func (b pmiBackend) Get(key string) (string, bool) {
	value, err := b.store().GetNow(context.Background(), key)
	return string(value), err == nil
}

func (b pmiBackend) Barrier() error { return b.store().Barrier(context.Background()) }

// pmiNames keeps the names of PMI-1, whose values are text, from those of PMIx.
const pmiNames = "pmi/"

func (b pmiBackend) Publish(service, port string) error {
	_, err := b.ask(context.Background(), proto.Publish{Name: []byte(pmiNames + service)}, []byte(port))
	return err
}

func (b pmiBackend) Lookup(service string) (string, error) {
	port, err := b.ask(context.Background(), proto.Lookup{Name: []byte(pmiNames + service)}, nil)
	return string(port), err
}

func (b pmiBackend) Unpublish(service string) error {
	_, err := b.ask(context.Background(), proto.Unpublish{Name: []byte(pmiNames + service)}, nil)
	return err
}

func (b pmiBackend) Spawn(apps []job.App, keys map[string]string) error {
	for i := range apps {
		apps[i].Command.Env = []string{"PMI_SPAWNED=1"}
	}
	_, err := b.spawn(context.Background(), proto.Spawn{Apps: apps, Keys: keys})
	return err
}

func (b pmiBackend) Abort(exitCode int, _ string) { b.abort(exitCode) } // MPICH has printed the message
