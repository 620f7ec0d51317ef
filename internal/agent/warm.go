package agent

import (
	"errors"
	"path/filepath"
	"slices"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/framework/warm"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// prepareWarm returns the parent that the ranks are forked from, or nil if they start cold. It runs off the loop.
func (a *Agent) prepareWarm(place framework.Rank, program job.Command) *warm.Parent {
	imports := environ.Get(place.Worker.Env, proto.EnvWarmImports)
	if !a.Spec.Warm && imports == "" || program.IsZero() || place.Gang.Apps != nil {
		return nil
	}
	other := place
	other.Rank, other.Attempt, other.Scratch, other.Ports = other.Rank+1, other.Attempt+1, "", nil
	other.World++
	if a.Spec.TakesLateNodes() { // a spare does not know whose place it will take
		other.HostRank++
	}
	ranks := warm.Ranks{
		One: rankCommand(place, program), Other: rankCommand(other, program),
		Bound: a.Spec.Bind != "none" || sharesHost(place.LocalView), Hook: string(a.hook()), Imports: imports,
	}
	ranks.Other.Env = environ.Without(ranks.Other.Env, proto.EnvAttempt)
	ranks.One.Env = environ.With(ranks.One.Env, "PMI_FD=")
	parent, err := warm.Prepare(filepath.Join(a.scratch(), "warm"), ranks)
	if err == nil && place.EngineMPI {
		parent, err = nil, errors.New("the ranks keep the launcher's MPI world, in which a parent could pass for one of them")
	}
	if err == nil {
		return parent
	}
	if place.Worker.IsZero() || imports != "" { // else the client has not asked, as Go's never does
		a.loop.Post(func() { a.noteWarm(proc.ForkNote{Text: err.Error(), Cold: true}) })
	}
	return nil
}

func (g *group) useParent(parent *warm.Parent) {
	g.parent = parent
	if parent != nil {
		g.warmRole = g.role.Name
	}
}

// awaitsParent reports whether all the ranks have yet to be forked.
func (g *group) awaitsParent() bool {
	return g.parent != nil && g.keeper != nil && !slices.ContainsFunc(g.members, func(m *member) bool { return m.PID != 0 })
}

// noteWarm says, once, why something is not warm. The first agent speaks for all, which would mostly say the same.
func (a *Agent) noteWarm(note proc.ForkNote) {
	line := "warm start: " + note.Text
	if note.Cold {
		line = "starting cold: " + note.Text
	}
	a.Log.Debug("warm", "node", a.Node, "note", line)
	if a.Node == 0 && !slices.Contains(a.warmNotes, line) {
		a.warmNotes = append(a.warmNotes, line)
		a.notice("%s", line)
	}
}

// standBy has a spare start the parent that its ranks would be forked from, which a view of other ranks tells enough of.
func (a *Agent) standBy(view job.LocalView) {
	g := &group{role: *a.Spec.Role(view.Role), view: view, tree: &tree{agent: a}}
	program, place := g.rankProgram(), g.placeOf(view.First, a.scratch())
	a.fileWork.Go(func() {
		a.writeHook()
		program.Env, _ = a.sliceGPUs(view, program.Env)
		parent := a.prepareWarm(place, program)
		a.loop.Post(func() {
			if parent == nil || a.groups[view.Role] != nil || a.verdict != nil {
				return
			}
			t := a.treeFor(g.role.Name, nil)
			t.warmRole = g.role.Name
			if t.keeper != nil {
				t.keeper.StartForkServer(parent.Command(rankCommand(place, withDefaults(program, g.threads()))))
			}
		})
	})
}
