package proto

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
)

// A request is a frame with a Call of the client's choosing. Its reply has the same Call, and is OK, an Error or
// the message that the request names.
func init() {
	wire.Register(
		Hello{}, Place{}, OK{}, Error{}, Cancel{},
		Get{}, Set{}, Add{}, Sum{}, Wait{}, Barrier{}, Locate{}, Peers{}, Watch{}, Left{}, Stop{}, Exec{},
		Waiting{}, Heartbeat{}, Advanced{},
	)
}

// MaxWaits requests of one client may be waiting, as for keys or barriers.
const MaxWaits = 4096

// The variables through which a process finds its job.
const (
	EnvJob     = "MUSTER_JOB"
	EnvSocket  = "MUSTER_SOCKET"
	EnvRole    = "MUSTER_ROLE"
	EnvRank    = "MUSTER_RANK" // RANK too, but other tools rewrite that
	EnvSize    = "MUSTER_SIZE"
	EnvAttempt = "MUSTER_ATTEMPT"
	EnvWorker  = "MUSTER_WORKER" // set in a pool's workers
	EnvSecret  = "MUSTER_SECRET"
)

const (
	// EnvWarm stands for --warm. A driver has it if its job is warm.
	EnvWarm = "MUSTER_WARM"
	// EnvWarmImports, in the command that a client names for workers, has them forked from a parent that imports
	// these modules. The workers do not get it.
	EnvWarmImports = "MUSTER_WARM_IMPORTS"
)

// EnvSlurmTask is set by Slurm for each task and batch script, and is withheld from a job's processes. One that has
// it beside EnvJob therefore belongs to something that a rank or driver submitted.
const EnvSlurmTask = "SLURM_TASK_PID"

// NotInherited lists the variables that a job must not take over from the process that starts it.
var NotInherited = []string{EnvSecret, EnvRole, EnvRank, EnvSize, EnvAttempt, EnvWorker, EnvSlurmTask}

// Hello is a client's first request. The reply is a Place.
type Hello struct {
	Version int
	// Role is the gang that the client belongs to or, if it is no rank, asks about. Without it, that is the only gang, or
	// else the only pool.
	Role    string `json:",omitempty"`
	Rank    int    // job.Nobody for a client that is no rank; the owner of a Join leaves it to its agent
	Attempt int    // in which the rank was started: its incarnation
}

// Gang is the role of a client that is a rank.
func (h Hello) Gang() string { return cmp.Or(h.Role, job.GangName) }

// HelloAs introduces a process, which gives any attempt that it has lived in as its incarnation.
func HelloAs(p job.Process) Hello {
	return Hello{Version: wire.Version, Role: p.Role, Rank: p.Rank, Attempt: p.Incarnation}
}

// Place tells a client where it is. A rank may get only Job, Role, Size, Rank and Socket.
type Place struct {
	Job     string
	Name    string
	Mode    job.Mode
	Host    string // the leader's
	Age     time.Duration
	Command []string
	Nodes   int
	Role    string
	Size    int // of the gang that the client has named, else of all; 0 while agents are still to join
	Rank    int
	Socket  string // of the client's agent
}

// OK is the reply that has nothing to add, but for a body.
type OK struct{}

// IsReply reports whether a message answers a question about the store or the job.
func IsReply(message any) bool {
	switch message.(type) {
	case OK, Error, Sum, Peers, status.Status, wire.TooLarge:
		return true
	}
	return false
}

// Cancel has the Call of an earlier request, and makes the leader answer that now: with a timeout that lists who
// was missing. A task is interrupted.
type Cancel struct{}

// Space is one of an attempt's separate key spaces.
type Space string

const (
	UserSpace  Space = ""
	PMISpace   Space = "pmi"
	InitSpace  Space = "pmi-init" // its barrier shows who has called MPI_Init
	LinksSpace Space = "links"    // where ranks tell each other how to connect
)

// OpenedKey, in LinksSpace, counts the endpoints that a rank has opened.
func OpenedKey(rank int) string { return "opened/" + strconv.Itoa(rank) }

// StoreRequest is a request that embeds a Space.
type StoreRequest interface{ In() Space }

func (s Space) In() Space { return s }

// Owner is the role whose store a request is for, if that is not the client's own.
type Owner string

// OwnerOf returns the Owner that a request names.
func OwnerOf(request any) string {
	if owned, can := request.(interface{ owner() Owner }); can {
		return string(owned.owner())
	}
	return ""
}

func (o Owner) owner() Owner { return o }

type (
	// Get replies with the value as its body. Unless Now, it waits for the key.
	Get struct {
		Space `json:",omitempty"`
		Owner `json:",omitempty"`
		Key   []byte
		Now   bool `json:",omitempty"`
	}
	// Set stores the body.
	Set struct {
		Space `json:",omitempty"`
		Owner `json:",omitempty"`
		Key   []byte
	}
	// Add adds to a counter, and replies with the Sum.
	Add struct {
		Space `json:",omitempty"`
		Owner `json:",omitempty"`
		Key   []byte
		Delta int64
	}
	Sum struct{ Value int64 }
	// Wait replies when all the keys are present.
	Wait struct {
		Space `json:",omitempty"`
		Owner `json:",omitempty"`
		Keys  [][]byte
	}
	// Barrier replies when every rank has asked. Each space has a barrier of its own.
	Barrier struct {
		Space `json:",omitempty"`
	}
)

// Locate asks for the Peers.
type Locate struct{}

// Peers is what a rank needs to make links of its own to the others.
type Peers struct {
	Key    []byte
	Ports  job.PortRange
	Blocks []Block // in rank order
}

// Block is the ranks under one agent.
type Block struct {
	Node, Count int
	Host, Addr  string
}

// Watch subscribes to Left and to TaskOver, which come with Call 0. Only an agent names the Role.
type Watch struct {
	Role string `json:",omitempty"`
}

// Left tells of ranks that are gone.
type Left struct {
	Role  string `json:",omitempty"`
	Ranks []Error
}

// Waiting tells of a collective that has long been waiting for Ranks, or with no What that the wait is over.
// Heartbeat is a program's own word that it makes progress, and Advanced tells that it has finished collectives
// since the last such message. None has a reply.
type (
	Waiting struct {
		What  string
		Ranks job.RankSet
	}
	Heartbeat struct{}
	Advanced  struct{}
)

// Stop ends the job. It has no reply: the connection closes when nothing of the job is left.
type Stop struct{ Now bool }

// Exec starts an agent beside that of Node. After the reply, the connection leads to the new agent.
type Exec struct{ Node int }

// Kind is the kind of an Error.
type Kind string

const (
	KindRefused  Kind = "refused"   // the request makes no sense here, or now
	KindAbsent   Kind = "absent"    // no such key
	KindRankDied Kind = "rank_died" // Rank has died or left, with ExitCode
	KindTimeout  Kind = "timeout"   // Ranks are still busy, or missing
	KindAborted  Kind = "aborted"   // the task has failed on, or was left by, Rank
)

// Error is the reply to a request that failed.
type Error struct {
	Kind     Kind
	Message  string
	Rank     int
	ExitCode int
	Ranks    job.RankSet `json:",omitempty"`
}

func (e Error) Error() string { return e.Message }

// ErrCallInUse refuses a request whose Call is not free.
var ErrCallInUse = errors.New("an earlier request with this number is still unanswered")

// AsError is the Error that err wraps, or else a refusal.
func AsError(err error) Error {
	if reply, ok := errors.AsType[Error](err); ok {
		return reply
	}
	return Refuse(err)
}

// Refuse is the reply to a request that cannot be served.
func Refuse(err error) Error { return Error{Kind: KindRefused, Message: err.Error()} }

// HangUp is the last word to a client that has broken the protocol.
func HangUp(why error) any { return Refuse(fmt.Errorf("the job has hung up on this client: %w", why)) }

// Departed is the reply to a request that needed a rank which is gone.
func Departed(exit job.Exit) Error {
	return Error{Kind: KindRankDied, Message: exit.Departure(), Rank: exit.Rank, ExitCode: exit.Status()}
}

// Ended is the last word to a client, which says why its requests will get no reply.
func Ended(v job.Verdict) Error {
	word := Error{Kind: KindRefused, Message: "the job has ended"}
	if len(v.Lines) > 0 {
		word.Message += ": " + v.Lines[0]
	}
	switch {
	case v.Reason == job.ReasonTimeout:
		word.Kind, word.Ranks = KindTimeout, v.Missing
	case v.Culprit != nil && v.Culprit.Rank >= 0:
		word.Kind, word.Rank, word.ExitCode = KindRankDied, v.Culprit.Rank, v.Culprit.Status()
	}
	return word
}

// LeaderLost is Ended for a job whose leader is gone. That is the loss of a node, and no rank's fault.
func LeaderLost(v job.Verdict) Error {
	word := Ended(v)
	word.Kind, word.Rank, word.ExitCode = KindRankDied, job.Nobody, v.ExitCode
	return word
}
