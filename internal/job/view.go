package job

import (
	"fmt"
	"slices"
)

// A View is one version of a role's membership: which incarnation fills each rank, and where. Every change of
// membership is the next view, which the leader pushes to the agents.
type View struct {
	Role    string
	Attempt int // the version, from 0
	Plan
	Incarnations []int // in the order of the ranks
}

// NewView returns the view of an attempt whose processes are all new.
func NewView(role string, attempt int, plan Plan) View {
	return View{role, attempt, plan, slices.Repeat([]int{attempt}, plan.Size)}
}

// Replacing returns the view of an attempt in which only these ranks have new processes.
func (v View) Replacing(attempt int, ranks RankSet) View {
	v.Attempt, v.Incarnations = attempt, slices.Clone(v.Incarnations)
	for _, rank := range ranks {
		v.Incarnations[rank] = attempt
	}
	return v
}

// Resolve returns the process that a client belongs to, which knows its rank and an attempt that it has lived in.
func (v View) Resolve(rank, attempt int) Process {
	if rank >= 0 && rank < v.Size && v.Incarnations[rank] <= attempt && attempt <= v.Attempt {
		return v.Process(rank)
	}
	return Process{v.Role, rank, attempt}
}

// Ranks lists the role's ranks. For a role that is no gang, that is Nobody alone.
func (v View) Ranks() RankSet { return Share{First: v.first(), Count: v.Size}.Ranks() }

func (v View) first() int {
	if v.Size == 0 {
		return 0
	}
	return v.Shares[0].First
}

// Process returns who fills a rank.
func (v View) Process(rank int) Process { return Process{v.Role, rank, v.Incarnations[rank-v.first()]} }

// Has reports whether p is a member. What comes from any other process is stale.
func (v View) Has(p Process) bool {
	return p.Rank >= v.first() && p.Rank < v.first()+v.Size && v.Process(p.Rank) == p
}

// Local returns what concerns one of the view's shares. The leader adds the rest.
func (v View) Local(share Share) LocalView {
	return LocalView{
		Role: v.Role, Attempt: v.Attempt, Size: v.Size, Hosts: v.Hosts,
		Share: share, Incarnations: v.Incarnations[share.First-v.first():][:share.Count],
	}
}

func (v View) String() string { return fmt.Sprintf("%s attempt %d, of %d", v.Role, v.Attempt, v.Size) }

// MaxCandidates is how many of the lowest agents may succeed a lost leader.
const MaxCandidates = 5

// Succession is what carries over to the next leader. Its Term is 0 if there must be none.
type Succession struct {
	Term   int // the next leader's; the first has 1
	Size   int // the agents, of which it needs more than half
	Losses int // of agents so far. Only agents that agree in these three count together
	Gangs  map[string]Standing
}

// Standing is how far a gang has come.
type Standing struct {
	Attempt  int  // its latest
	Free     int  // attempts that cost no restart
	Finished bool // it has succeeded, and does not start again
}

// Agrees reports whether two agents last heard the same of their leader, as far as a majority needs.
func (s Succession) Agrees(other Succession) bool {
	return s.Term == other.Term && s.Size == other.Size && s.Losses == other.Losses
}

// LocalView is an agent's part of a View, with all that it needs to start its processes and to answer them. But for
// Addrs, its size does not grow with the job's.
type LocalView struct {
	Role                 string
	Attempt, Size, Hosts int
	Share
	Incarnations []int // of the share's ranks

	Job       string
	Worker    Command        // set where a pool's client named the command
	Addr      string         // where the other hosts reach this one
	Leader    string         // where they reach the leader's
	Root      string         // where they reach the servers that rank 0 or a sidecar hosts
	Ports     map[string]int // of the services, by name
	Addrs     []string       `json:",omitempty"` // of every rank, only for a framework that needs them all
	Mapping   string         // which ranks share a host, in PMI's notation
	World     int            // the number of the ranks' MPIWorld
	Spawned   *Role          `json:",omitempty"` // the role, if no Spec has it
	EngineMPI bool           // the ranks keep the engine's MPI world
}

// Process returns who fills one of the share's ranks.
func (v LocalView) Process(rank int) Process {
	return Process{v.Role, rank, v.Incarnations[rank-v.First]}
}

// Has reports whether the process that filled the rank in this attempt is one of the agent's members.
func (v LocalView) Has(rank, attempt int) bool {
	return v.Holds(rank) && v.Incarnations[rank-v.First] <= attempt && attempt <= v.Attempt
}
