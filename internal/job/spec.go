// Package job is the vocabulary that muster's parts share: what a job is (Spec, Role), where its processes run
// (Plan, View), what can happen to it and be done about that (Event, Action), and how it ends (Exit, Verdict). It
// does no I/O and reads no clock. Package lifecycle makes the decisions.
package job

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kballard/go-shellquote"
)

// Limits on the size of a job.
const (
	MaxRanks        = 1 << 20
	MaxRanksPerNode = 4096
	MaxNodes        = 1 << 16
)

// Mode is the name under which users know a list of roles. It is shown, and agents must agree on it, but only
// NewSpec asks which it is.
type Mode string

const (
	Run   Mode = "run"
	Drive Mode = "drive"
	Serve Mode = "serve"
	Join  Mode = "join"
)

// Spec describes a job. Every agent has its own; the leader's settles what concerns them all.
type Spec struct {
	Mode  Mode
	Name  string
	Roles []Role // the gangs come first
	Until string // the gang whose end is the job's; else all must end

	PerNode string // ranks on each host: a number, "gpu" or "cpu"
	Slots   int    // ranks under this agent, as a host list gave them

	Nodes    int    // 0 asks the engine
	NodeRank int    // and so does -1; or AnyNode, or AnyFollower
	Leader   string // host:port
	Launch   string // keeps apart the jobs that meet at one address; else the engine's name for the launch does
	// With MinNodes, the job begins LastCall after that many have joined, even if fewer than Nodes have, and a
	// restart goes on without lost nodes while that many remain.
	MinNodes     int
	LastCall     time.Duration
	ByName       bool // ranks follow the natural order of the hosts' names, not of the nodes' numbers
	HostPerAgent bool // each agent counts as a host, even if it shares one

	Spares         int           // of the Nodes, which get no ranks until another is lost
	ReplaceTimeout time.Duration // how long ranks wait for a node, if there is no spare
	Check          string        // a shell command that a host must pass before processes start there
	FixedRankZero  bool          // rank 0 must be on the leader's host

	Frameworks []string
	Settings   map[string]string // package framework defines the keys
	Ports      PortRange
	Allow      []netip.Prefix

	Grace, FailGrace          time.Duration
	StartTimeout, NodeTimeout time.Duration
	HangTimeout               time.Duration // 0 for none
	Warm                      bool          // Python ranks are forked from a parent that has done their imports
	NoInspect                 bool          // Python ranks get no hook

	Label   string             // auto, always or never
	Show    map[string]RankSet // by role, or under "" for every role; nil shows all
	Routing *Routing           // if set, it replaces Label and Show
	LogDir  string
	Stdin   Process // who reads it, in every incarnation; nobody if it has no Role
	Bind    string
	Report  string
	Trace   string
	HTTP    string // where to serve health and metrics
}

// These node ranks leave an agent's number to the leader.
const (
	AnyNode     = -2 // it leads if the leader's address is its own, and is free
	AnyFollower = -3
)

// NoNode is the node of a share that is vacant.
const NoNode = -1

// NewSpec returns a description with the mode's roles, which have no commands yet, and every default in place.
func NewSpec(mode Mode) Spec {
	s := Spec{
		Mode:         mode,
		NodeRank:     -1,
		Settings:     map[string]string{},
		Grace:        25 * time.Second, // inside the 30 that Slurm and Kubernetes give
		FailGrace:    5 * time.Second,
		StartTimeout: 10 * time.Minute,
		NodeTimeout:  30 * time.Second,
		Label:        "auto",
		Bind:         "none",
	}
	switch mode {
	case Run:
		s.Roles, s.Stdin = []Role{{Name: GangName, Kind: Program}}, Process{Role: GangName}
	case Drive:
		s.Roles = []Role{{Name: GangName, Kind: Workers}, {Name: DriverName, Kind: Driver}}
		s.Stdin = Process{Role: DriverName, Rank: Nobody}
	case Serve:
		s.Roles = []Role{{Name: GangName, Kind: Workers}}
	case Join:
		s.Roles = []Role{{Name: GangName, Kind: External}}
	}
	return s
}

// Gang is the first role that has ranks, and in most jobs the only one.
func (s Spec) Gang() *Role { return &s.Roles[0] }

// Role returns the role of this name, or nil.
func (s Spec) Role(name string) *Role {
	if i := slices.IndexFunc(s.Roles, func(r Role) bool { return r.Name == name }); i >= 0 {
		return &s.Roles[i]
	}
	return nil
}

// Driver returns the job's first driver, or nil.
func (s Spec) Driver() *Role {
	if i := slices.IndexFunc(s.Roles, func(r Role) bool { return r.Kind == Driver }); i >= 0 {
		return &s.Roles[i]
	}
	return nil
}

// HasDriver reports whether the job ends with a driver.
func (s Spec) HasDriver() bool { return s.Driver() != nil }

// TakesLateNodes reports whether an agent may join a job that has begun, and whether the job may outlive one.
func (s Spec) TakesLateNodes() bool { return s.Spares > 0 || s.ReplaceTimeout > 0 || s.MinNodes > 0 }

// FailsOver reports whether the job may outlive its leader, which takes a majority that does not count that.
func (s Spec) FailsOver() bool {
	return s.TakesLateNodes() && s.Nodes > 2 && !s.HasDriver() &&
		!slices.ContainsFunc(s.Gangs(), func(r Role) bool { return r.MaxRestarts == 0 })
}

// StopTime is the longest that an agent takes to notice that its leader is out of reach, and to stop its ranks.
func (s Spec) StopTime() time.Duration { return s.NodeTimeout + s.FailGrace }

// Command is what the user asked to run: the driver's, or the gangs' one, or else each gang's as --role gives it.
func (s Spec) Command() []string {
	if driver := s.Driver(); driver != nil {
		return driver.Command.Args
	}
	if !slices.ContainsFunc(s.Gangs(), func(r Role) bool { return !slices.Equal(r.Command.Args, s.Gang().Command.Args) }) {
		return s.Gang().Command.Args
	}
	var flags []string
	for _, gang := range s.Gangs() {
		flags = append(flags, "--role", strings.TrimSpace(fmt.Sprintf("%s=%d %s", gang.Name, gang.Ranks, shellquote.Join(gang.Command.Args...))))
	}
	return flags
}

// CheckRanks reports a flag that names a rank which the job does not have. size is that of a gang that is left to the nodes.
func (s Spec) CheckRanks(size int) error {
	check := func(flag, role string, ranks RankSet) error {
		whose, last := "the job", slices.MaxFunc(s.Gangs(), func(a, b Role) int { return a.Ranks - b.Ranks }).Ranks-1
		if !s.HasRoles() {
			last = size - 1
		}
		if Shown(role) != "" {
			gang, err := s.FindGang(role)
			if err != nil {
				return fmt.Errorf("%s: %w", flag, err)
			}
			whose, last = "that role", gang.Ranks-1
		}
		if ranks[len(ranks)-1] > last {
			return fmt.Errorf("%s %s: %s's last rank is %d", flag, Label(role, ranks.String()), whose, last)
		}
		return nil
	}
	var err error
	if s.Stdin.Role != "" && s.Stdin.Rank != Nobody {
		err = check("--stdin", s.Stdin.Role, RankSet{s.Stdin.Rank})
	}
	for _, role := range slices.Sorted(maps.Keys(s.Show)) {
		err = cmp.Or(err, check("--show", role, s.Show[role]))
	}
	return err
}

// Shows reports whether --show lets a rank's output reach the console.
func (s Spec) Shows(p Process) bool {
	return s.Show == nil || s.Show[""].Has(p.Rank) || s.Show[p.Role].Has(p.Rank)
}

// PortRange bounds the ports that a job listens on. The zero value leaves the choice to the kernel.
type PortRange struct{ First, Last int }

// Routing says, by local rank, which streams reach the console. The logs get all of them.
type Routing struct {
	Hidden   Streams
	Labelled Streams // these are shown even if they are also Hidden
	Only     RankSet // nil for all local ranks
	Prefix   string  // if set, it replaces the label
}

// These stand for a rank's numbers in Routing.Prefix. No argument can contain them.
const RankMark, LocalRankMark = "\x00r", "\x00l"

// PrefixOf returns the Prefix of one rank.
func (r *Routing) PrefixOf(rank, local int) string {
	return strings.NewReplacer(RankMark, strconv.Itoa(rank), LocalRankMark, strconv.Itoa(local)).Replace(r.Prefix)
}

// Streams chooses among the ranks' stdout and stderr.
type Streams struct {
	All     Stream
	ByLocal map[int]Stream
}

// Stream is a set of one rank's streams.
type Stream int

const (
	Stdout Stream = 1 << iota
	Stderr
)

// Any reports whether any stream is chosen.
func (s Streams) Any() bool {
	for _, stream := range s.ByLocal {
		s.All |= stream
	}
	return s.All != 0
}

func (s Streams) has(local int, stream Stream) bool { return (s.All|s.ByLocal[local])&stream != 0 }

// Shows says whether a stream of a local rank reaches the console, and whether it has a label there.
func (r *Routing) Shows(local int, stream Stream) (shown, labelled bool) {
	labelled = r.Labelled.has(local, stream)
	return (r.Only == nil || r.Only.Has(local)) && (labelled || !r.Hidden.has(local, stream)), labelled
}
