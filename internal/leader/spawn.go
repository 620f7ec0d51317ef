package leader

import (
	"slices"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

func (l *Leader) spawn(c *client, call uint64, request proto.Spawn) error {
	spawning, err := l.lifecycle.PlanSpawn(c.Process, request.Apps)
	if err != nil {
		return err
	}
	g := l.addGang(spawning.Role)
	for key, value := range request.Keys {
		if err := g.attempt.spaces[proto.PMISpace].Set(key, []byte(value)); err != nil {
			g.remove()
			return err
		}
	}
	l.step(spawning)
	c.reply(call, g.describeWorld())
	return nil
}

// remove forgets a spawned gang that has ended, since a job may spawn any number in turn.
func (g *gang) remove() {
	g.finish()
	g.attempt.close()
	for _, c := range g.clients {
		if c.gang == g {
			c.reply(0, proto.Detach{})
			g.detach(c)
		}
	}
	for _, agent := range g.agents {
		delete(agent.watching, g.role.Name)
	}
	g.gangs = slices.DeleteFunc(slices.Clone(g.gangs), func(other *gang) bool { return other == g })
}

// parent returns the gang that spawned this one, or nil.
func (g *gang) parent() *gang {
	if g.role.Kind != job.Spawned {
		return nil
	}
	return g.gangOf(g.role.Parent)
}
