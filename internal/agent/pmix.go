package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/port"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/acl"
	"github.com/muster/muster/internal/store/pmix"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// mostPMIxNotices keeps a program that tries again and again from filling the log.
const mostPMIxNotices = 20

// pmixServer serves all the agent's gangs at one port, which no restart changes.
type pmixServer struct {
	listener net.Listener // nil until there are ranks to serve
	said     map[string]bool
}

func (s *pmixServer) close() {
	if s.listener != nil {
		s.listener.Close()
	}
}

// mpiEnv adds the variables that lead Open MPI to the server, and keep MPICH from it.
func (g *group) mpiEnv(env []string) []string {
	a := g.agent
	if a.pmix.listener == nil {
		// No other host can reach this port, so it takes none of --port-range.
		l, err := port.Listen("127.0.0.1", 0, job.PortRange{})
		if err != nil {
			a.fail(fmt.Errorf("serving PMIx: %w", err))
			return env
		}
		a.pmix = pmixServer{acl.Listener(l, nil, a.pmixNotice), map[string]bool{}}
		go a.acceptPMIx(a.pmix.listener)
	}
	env = environ.WithDefaults(env, "MPIR_CVAR_PMI_VERSION=1") // offered both, MPICH 5 would abort
	if a.Spec.Nodes == 1 {
		env = environ.WithDefaults(env, pmix.OneHostVariable)
	}
	if g.oversubscribed() {
		env = environ.WithDefaults(env, pmix.OversubscribedVariable)
	}
	return environ.With(env, pmix.ServerVariables(port.Of(a.pmix.listener), a.Host)...)
}

func (g *group) oversubscribed() bool { return g.view.CPUSize > g.cpuCount() }

func (a *Agent) acceptPMIx(l net.Listener) {
	for {
		conn, err := l.Accept()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				a.fail(fmt.Errorf("serving PMIx: %w", err))
			}
			return
		}
		go func() {
			if err := pmix.Serve(conn, a.admitPMIx); err != nil {
				a.pmixNotice(err)
			}
		}()
	}
}

func (a *Agent) pmixNotice(err error) {
	line := printable.Line(err.Error())
	a.loop.Post(func() {
		if said := a.pmix.said; !said[line] && len(said) < mostPMIxNotices {
			said[line] = true
			a.notice("%s", line)
		}
	})
}

func (a *Agent) admitPMIx(namespace string, rank int) (world *pmix.World, backend pmix.Backend, _ error) {
	a.loop.Call(func() {
		for _, g := range a.groups {
			if m := g.member(rank); m != nil && g.role.IsGang() && namespace == pmix.Namespace(a.Welcome.Job, g.view.World) {
				world, backend = g.pmixWorld(), pmixBackend{&mpiClient{rank: m}, g.pmixWorld()}
			}
		}
	})
	if world == nil {
		return nil, nil, fmt.Errorf("turned away a PMIx client: %s has no rank %d of %.80q", a.Host, rank, namespace)
	}
	return world, backend, nil
}

func (g *group) pmixWorld() *pmix.World {
	if a := g.agent; g.pmix == nil {
		folder := state.MPIFolder(a.socket, g.view.World)
		g.pmix = &pmix.World{Job: a.Welcome.Job, Number: g.view.World, Folder: folder, Oversubscribed: g.oversubscribed()}
	}
	return g.pmix
}

// pmixBackend is a pmix.Backend.
type pmixBackend struct {
	*mpiClient
	world *pmix.World
}

func (b pmixBackend) Init() {
	b.init(proc.Leftovers{Folder: b.world.Folder})
	if err := os.MkdirAll(b.world.Folder, 0o700); err != nil {
		b.Notice(err)
	}
}

func (b pmixBackend) Describe(ctx context.Context, world int) (job.MPIWorld, error) {
	return client.Ask[job.MPIWorld](ctx, b.open(), proto.DescribeWorld{World: world})
}

func (b pmixBackend) Put(ctx context.Context, key string, value []byte) error {
	return b.store().Set(ctx, key, value)
}

func (b pmixBackend) GetIn(ctx context.Context, world int, key string, wait bool) ([]byte, error) {
	if world == b.world.Number { // which the proxy fetches once for all the agent's ranks
		return b.find(ctx, proto.Get{Space: proto.PMISpace, Key: []byte(key), Now: !wait})
	}
	return b.find(ctx, proto.GetInWorld{World: world, Key: []byte(key), Now: !wait})
}

func (b pmixBackend) find(ctx context.Context, request any) ([]byte, error) {
	value, err := b.ask(ctx, request, nil)
	if failure, _ := errors.AsType[proto.Error](err); failure.Kind == proto.KindAbsent {
		err = pmix.ErrAbsent
	}
	return value, err
}

func (b pmixBackend) Barrier(ctx context.Context) error { return b.store().Barrier(ctx) }

func (b pmixBackend) Fence(ctx context.Context, tag string, members []job.MPIRanks) (int, error) {
	fenced, err := client.Ask[proto.Fenced](ctx, b.open(), proto.Fence{Tag: []byte(tag), Members: members})
	return fenced.Number, err
}

func (b pmixBackend) Publish(ctx context.Context, name string, value []byte, once bool) error {
	_, err := b.ask(ctx, proto.Publish{Name: []byte(name), Once: once}, value)
	return err
}

func (b pmixBackend) Lookup(ctx context.Context, name string, wait bool) ([]byte, error) {
	return b.find(ctx, proto.Lookup{Name: []byte(name), Wait: wait})
}

func (b pmixBackend) Unpublish(ctx context.Context, name string) error {
	_, err := b.find(ctx, proto.Unpublish{Name: []byte(name)})
	return err
}

func (b pmixBackend) Spawn(ctx context.Context, apps []job.App) (job.MPIWorld, error) {
	return b.spawn(ctx, proto.Spawn{Apps: apps})
}

func (b pmixBackend) RemoveAtEnd(pattern string) { b.removeAtEnd(proc.Leftovers{Pattern: pattern}) }

func (b pmixBackend) Print(text string) {
	m, lines := b.rank, []byte(strings.TrimRight(text, "\n")+"\n")
	m.tail.Write(lines)
	if m.writers.err != nil {
		m.writers.err.Write(lines)
	}
}

func (b pmixBackend) Abort(exitCode int) { b.abort(exitCode) }
