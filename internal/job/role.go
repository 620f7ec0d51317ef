package job

import (
	"encoding/json"
	"strconv"
	"time"
)

// A Role is processes that start together, run one command, and are stopped and restarted together.
type Role struct {
	Name        string
	Kind        Kind
	Command     Command // a pool's first client may name it instead, and a sidecar's comes from its framework
	Ranks       int     // of a gang; 0 leaves it to PerNode or Slots, else one for each agent
	MaxRestarts int

	// Apps give some ranks another command. With any, they have all the ranks between them.
	Apps []App `json:",omitempty"`
	// Parent names the gang to whose attempt a spawned one belongs.
	Parent string `json:",omitempty"`
	// Serves names the role that needs this one for as long as it runs: a sidecar's gang, or a program's driver.
	Serves string
	// After names the driver whose end starts this one.
	After string
	// A driver with a ShutdownTimeout is there to have the ranks end by themselves. They, and it, get that long.
	ShutdownTimeout time.Duration
}

// The roles that NewSpec makes.
const GangName, DriverName = "default", "driver"

// Kind says what a role's processes are for, and so what their end means.
type Kind string

const (
	// These are gangs.
	Program  Kind = "program"  // a failure ends the attempt
	Workers  Kind = "workers"  // of a pool, which a failure breaks until a client restarts it
	External Kind = "external" // the ranks exist already, and each runs an agent for itself
	Spawned  Kind = "spawned"  // by MPI ranks, while the job runs; its failure is its parent's

	// These are one process.
	Driver  Kind = "driver"  // it runs on the leader's host, and the job ends when it does
	Sidecar Kind = "sidecar" // it runs beside its gang's rank 0 for one attempt, which its failure ends
)

// IsGang reports whether the role has ranks.
func (r Role) IsGang() bool { return r.Kind != Driver && r.Kind != Sidecar }

// Nobody is the rank of a process or client that has none.
const Nobody = -1

// Process tells one of a job's processes from all others, past and present.
type Process struct {
	Role        string
	Rank        int
	Incarnation int // the attempt in which it was started
}

// Name is the process in a sentence.
func (p Process) Name() string {
	if p.Rank == Nobody {
		return "the " + p.Role
	}
	return "rank " + strconv.Itoa(p.Rank)
}

// FullName is Name for a sentence that is not about the role.
func (p Process) FullName() string {
	if p.Rank == Nobody {
		return p.Name()
	}
	return RankSet{p.Rank}.NamedIn(p.Role)
}

// Command is a program with its arguments.
type Command struct {
	Args []string
	Env  []string // KEY=VALUE
	Dir  string
}

// IsZero reports whether no program is named.
func (c Command) IsZero() bool { return len(c.Args) == 0 }

// rawCommand is a Command on the wire. Arguments and paths are any bytes, and JSON strings would replace those
// that are not UTF-8.
type rawCommand struct {
	Args [][]byte `json:"args"`
	Env  [][]byte `json:"env"`
	Dir  []byte   `json:"dir"`
}

func (c Command) MarshalJSON() ([]byte, error) {
	return json.Marshal(rawCommand{convert[[]byte](c.Args), convert[[]byte](c.Env), []byte(c.Dir)})
}

func (c *Command) UnmarshalJSON(data []byte) error {
	var raw rawCommand
	err := json.Unmarshal(data, &raw)
	*c = Command{convert[string](raw.Args), convert[string](raw.Env), string(raw.Dir)}
	return err
}

func convert[To, From string | []byte](from []From) []To {
	to := make([]To, len(from))
	for i, text := range from {
		to[i] = To(text)
	}
	return to
}
