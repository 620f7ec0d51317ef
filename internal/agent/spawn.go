package agent

import (
	"os"
	"path/filepath"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
)

// inherit gives a spawned gang the variables and the folder that its parent's ranks were started with.
func (g *group) inherit(parent *group) {
	g.role.Command.Args = g.role.Apps[0].Command.Args
	if parent != nil {
		g.parentView = parent.view
		g.role.Command.Env = environ.With(parent.role.Command.Env, parent.view.Worker.Env...)
		g.role.Command.Dir = parent.role.Command.Dir
	}
}

// appOf turns the gang's program into that of a rank, if the gang has apps.
func (g *group) appOf(rank int, program job.Command) job.Command {
	if g.role.Apps == nil {
		return program
	}
	app := g.role.Apps[job.AppOf(g.role.Apps, rank)].Command
	program.Args, program.Env = app.Args, environ.With(program.Env, app.Env...)
	if app.Dir != "" {
		program.Dir = app.Dir
	}
	return program
}

// forget drops what the agent keeps for a role's next attempt, which a spawned gang does not have.
func (g *group) forget() {
	a, name := g.agent, g.role.Name
	delete(a.latest, name)
	delete(a.hooks.gangs, name)
	a.proxy.Forget(name)
	a.fileWork.Go(func() { os.RemoveAll(filepath.Join(a.scratch(), "ranks", name)) })
}
