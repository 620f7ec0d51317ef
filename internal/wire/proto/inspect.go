package proto

import (
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
)

func init() {
	wire.Register(Inspect{}, status.Status{}, Probe{}, Probed{}, Dump{}, Progress{}, Watching{})
}

// Depth is how closely to look at a job. Each takes in those before it.
type Depth int

const (
	Leader    Depth = iota // only what the leader knows, and no ranks
	Processes              // what /proc shows
	Spinning               // where busy threads are, for which each is paused a moment
	Stacks
)

// Inspect is a client's request for a status.Status.
type Inspect struct {
	Depth Depth
	Own   bool // only the ranks under the client's own agent
}

// Probe asks an agent about its ranks of one gang. The answer is Probed, with the same Call.
type Probe struct {
	Role    string
	Depth   Depth
	Port    int    `json:",omitempty"` // if set, the ranks' connections to it are listed
	Library string `json:",omitempty"` // a part of a shared library's path

	Collectives  bool `json:",omitempty"` // the hooks are asked where the ranks are
	AfterFailure bool `json:",omitempty"` // and a rank's last collective may have timed out
}

// Probed is what an agent sees.
type Probed struct {
	Ranks       []status.Rank
	Transfers   bool        // some rank has read or written data, or may have on a GPU
	Suspended   bool        // by the user's Ctrl-Z, or by a slow reader of the output
	HasLibrary  bool        // its first rank has loaded that
	Connections map[int]int `json:",omitempty"` // ranks, by the local ports of those connections

	Records         diagnose.Records `json:",omitzero"`
	SinceCollective *status.Seconds  `json:",omitempty"` // the last that a hook saw finish
}

// LongWait is how long a wait lasts before the user is told what it is for.
const LongWait = 5 * time.Second

// Watching is what an agent says by itself of the hooks in a gang's ranks, when that changes.
type Watching struct {
	Role    string
	Any     bool // some rank has made a group
	Blocked bool // some rank has been in one collective for LongWait
}

// Dump asks a client for the stacks of its process. It answers with a Dump whose body they are.
type Dump struct{}

// Progress has an agent show what the job has long been waiting for. Without What, that wait is over.
type Progress struct {
	What string
	For  status.Seconds
}
