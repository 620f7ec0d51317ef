package leader

import (
	"errors"
	"slices"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// Each gang is an MPI world, from one start of all its ranks to the next.

// mpiWorlds is what those of a job share.
type mpiWorlds struct {
	last   int            // the number of the latest
	hosts  map[string]int // their numbers, by job.Node.HostID
	fences fences
	names  names
}

// worldsPerTerm keeps a new leader's numbers from those of worlds that a frozen agent may still have files of.
const worldsPerTerm = 1 << 12

var errWorldEnded = errors.New("that MPI world has ended")

func newMPIWorlds(succeeds *Predecessor) mpiWorlds {
	m := mpiWorlds{hosts: map[string]int{}, fences: fences{open: map[string]*fence{}}}
	if succeeds != nil {
		m.last = (succeeds.Term - 1) * worldsPerTerm
	}
	return m
}

func (g *gang) beginWorld() {
	g.endWorld()
	g.mpi.last++
	// Open MPI 5 tells worlds apart by the lowest 16 bits, of which all ones mean any.
	for taken := func(other *gang) bool { return uint16(other.world) == uint16(g.mpi.last) }; uint16(g.mpi.last) >= 0xfffe || slices.ContainsFunc(g.gangs, taken); {
		g.mpi.last++
	}
	g.world = g.mpi.last
}

func (g *gang) endWorld() {
	g.mpi.names.removeAllOf(g)
	g.mpi.fences.fail(proto.Refuse(errWorldEnded), func(f *fence) bool { _, has := f.members[g]; return has })
}

func (l *Leader) gangOfWorld(number int) (*gang, error) {
	if i := slices.IndexFunc(l.gangs, func(g *gang) bool { return g.world == number }); i >= 0 && number != 0 {
		return l.gangs[i], nil
	}
	return nil, errWorldEnded
}

func (g *gang) serveMPI(c *client, f wire.Frame) error {
	if c.Rank == job.Nobody {
		return errors.New("only a rank is in an MPI world")
	}
	if err := c.checkWait(f.Call); err != nil {
		return err
	}
	switch m := f.Message.(type) {
	case proto.DescribeWorld:
		other, err := g.gangOfWorld(m.World)
		if err == nil {
			c.reply(f.Call, other.describeWorld())
		}
		return err
	case proto.GetInWorld:
		other, err := g.gangOfWorld(m.World)
		if err != nil {
			return err
		}
		return other.serveStore(c, wire.Frame{Message: proto.Get{Key: m.Key, Now: m.Now}, Call: f.Call}, proto.PMISpace)
	case proto.Fence:
		return g.enterFence(c, f.Call, m)
	case proto.Publish:
		return g.mpi.names.publish(c, f, m)
	case proto.Lookup:
		return g.mpi.names.lookup(c, f.Call, m)
	case proto.Unpublish:
		return g.mpi.names.unpublish(c, f.Call, m)
	case proto.Spawn:
		return g.spawn(c, f.Call, m)
	}
	return nil
}

func (g *gang) describeWorld() job.MPIWorld {
	world, hosts := job.MPIWorld{Number: g.world}, g.mpi.hosts
	for _, share := range g.attempt.view.Shares {
		if _, known := hosts[share.Node.HostID]; !known {
			hosts[share.Node.HostID] = len(hosts)
		}
		if share.Count > 0 {
			world.Blocks = append(world.Blocks, job.MPIBlock{Count: share.Count, Host: share.Node.Host, HostNumber: hosts[share.Node.HostID]})
		}
	}
	for _, app := range g.role.Apps {
		world.Apps = append(world.Apps, job.App{Ranks: app.Ranks})
	}
	return world
}

// noteMPIWaits tells of the gang's ranks that wait in a fence, or for a name.
func (g *gang) noteMPIWaits(note func(rank int, w status.Wait, since time.Time)) {
	for _, f := range g.mpi.fences.open {
		if _, has := f.members[g]; !has {
			continue
		}
		missing := f.missing(g)
		shown := status.Wait{
			Kind: status.InBarrier, What: "the making or ending of an MPI communicator", For: missing.String(), Missing: missing, Outside: missing == nil,
		}
		for p, w := range f.arrived {
			if p.Role == g.role.Name {
				note(p.Rank, shown, w.since)
			}
		}
	}
	for _, waiting := range g.mpi.names.waiting {
		for _, w := range waiting {
			if w.client.gang == g {
				note(w.client.Rank, status.Wait{Kind: status.ForKey, What: "the other side of an MPI port", Outside: true}, w.since)
			}
		}
	}
}
