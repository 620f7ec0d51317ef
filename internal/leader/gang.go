package leader

import (
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/wire/proto"
)

// gang is all that the leader keeps for one role that has ranks.
type gang struct {
	*Leader
	role     job.Role
	plan     job.Plan // its Size is 0 until all agents have joined
	attempt  *attempt
	world    int // the number of its MPI world; 0 before the first
	finished bool
	pool     *pool.Machine // nil unless the gang is one

	recoveries int
	cancelled  []*wait          // in barriers, and not yet answered
	unplaced   []*wait          // the Hellos of ranks that came before the first view
	heldCalls  map[int]heldCall // by rank

	stalls      stallMonitor
	timeline    timeline
	breakpoints breakpoints
}

func (l *Leader) addGang(role job.Role) *gang {
	g := &gang{Leader: l, role: role, heldCalls: map[int]heldCall{}, timeline: timeline{tracer: &l.tracer, role: role.Name}}
	g.attempt = newAttempt(role.Name, &g.timeline)
	g.stalls = stallMonitor{gang: g, said: map[string]bool{}, lingering: map[job.Process]bool{}}
	g.breakpoints = breakpoints{gang: g, byRank: map[int][]*breakpoint{}, following: map[int]*debugger{}}
	if role.Kind == job.Workers {
		g.pool = pool.New(pool.Config{
			Job: l.Job, Role: role, FailGrace: l.Spec.FailGrace, Log: l.Log, Awaited: g.awaited, CanRestart: g.canRestart,
			Obstacle: func() string { return l.lifecycle.Obstacle(role.Name) },
		})
	}
	l.gangs = append(l.gangs, g)
	return g
}

// gangOf returns nil for a role that has no ranks.
func (l *Leader) gangOf(role string) *gang {
	if i := slices.IndexFunc(l.gangs, func(g *gang) bool { return g.role.Name == role }); i >= 0 {
		return l.gangs[i]
	}
	return nil
}

// findGang is gangOf for a name that a client gave.
func (l *Leader) findGang(role string) (*gang, error) {
	if g := l.gangOf(role); g != nil {
		return g, nil
	}
	return nil, job.NoRole(role, namesOf(l.gangs))
}

func namesOf(gangs []*gang) (names []string) {
	for _, g := range gangs {
		names = append(names, g.role.Name)
	}
	return names
}

func (l *Leader) pools() []*gang {
	return slices.DeleteFunc(slices.Clone(l.gangs), func(g *gang) bool { return g.pool == nil })
}

// impliedGang is the one that a client means which names none, or nil if that is not clear.
func (l *Leader) impliedGang() *gang {
	if !l.Spec.HasRoles() || len(l.Spec.Gangs()) == 1 {
		return l.gangs[0]
	}
	if pools := l.pools(); len(pools) == 1 {
		return pools[0]
	}
	return nil
}

// nameARole refuses the request of a client that has no gang.
func (l *Leader) nameARole(request any) error {
	if _, opens := request.(proto.Open); !opens {
		return fmt.Errorf("the job has several roles, so name one: %s", strings.Join(namesOf(l.gangs), ", "))
	}
	if pools := l.pools(); len(pools) > 0 {
		return fmt.Errorf("the job has several pools, so name the role of one: %s", strings.Join(namesOf(pools), ", "))
	}
	return l.errNoPool()
}

func (g *gang) running() bool   { return g.lifecycle.Running(g.role.Name) }
func (g *gang) awaited() string { return g.lifecycle.Awaited(g.role.Name) }

// say tells the user something about the gang's ranks.
func (g *gang) say(line string) { g.notice(job.About(g.role.Name, line)) }

// tellAgents reaches those that have a part in the gang's present attempt.
func (g *gang) tellAgents(message any) {
	for _, share := range g.attempt.view.Shares {
		if agent := g.agents[share.Node.Index]; agent != nil {
			agent.tell(message)
		}
	}
}

// standBy tells a spare what the gang's processes are like.
func (g *gang) standBy(spare *conn) {
	if view := g.attempt.sample; view.Size > 0 && view.Spawned == nil && (g.Spec.Warm || g.pool != nil) {
		view.Node, view.Addr = spare.join.Node, g.addresses().of(spare).String()
		spare.tell(proto.StandBy{View: view})
	}
}
