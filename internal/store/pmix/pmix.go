// Package pmix serves PMIx, the protocol by which the ranks of Open MPI find each other.
//
// A rank connects to the address in its variables, and greets with its namespace, which is an MPI world, and its rank.
// It asks for a description of the world, commits what the others need in order to reach it, passes a fence with them,
// and then gets their data as it needs it. Requests carry tags, and may be answered in any order.
//
// The server poses as one of PMIx 3.2, whose encoding every later client still speaks. It looks into no committed data.
package pmix

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"

	"github.com/muster/muster/internal/job"
)

// A Backend carries out the requests of one rank. Its methods may be called at the same time, and may block. Worlds
// are known by their numbers.
type Backend interface {
	Init()
	Describe(ctx context.Context, world int) (job.MPIWorld, error)
	// Put must make the value visible to every rank by the end of the next barrier or fence.
	Put(ctx context.Context, key string, value []byte) error
	GetIn(ctx context.Context, world int, key string, wait bool) ([]byte, error)
	// Barrier is for the rank's whole world.
	Barrier(ctx context.Context) error
	// Fence is for any other ranks. It gives them all a number that no other fence has.
	Fence(ctx context.Context, tag string, members []job.MPIRanks) (int, error)

	Publish(ctx context.Context, name string, value []byte, once bool) error
	Lookup(ctx context.Context, name string, wait bool) ([]byte, error)
	Unpublish(ctx context.Context, name string) error

	// Spawn starts another world, and tells the user if it cannot.
	Spawn(ctx context.Context, apps []job.App) (job.MPIWorld, error)

	// RemoveAtEnd names, by a glob pattern, files that must not outlive the world.
	RemoveAtEnd(pattern string)
	// Print shows text as the rank's own error output.
	Print(text string)
	// Notice tells the user why a request has failed, which PMIx has no way to.
	Notice(err error)
	Finalize()
	// Abort must end every rank, including this one.
	Abort(exitCode int)
	Close()
}

// ErrAbsent is a backend's error for a key or name that is not there.
var ErrAbsent = errors.New("not found")

// A World is what the ranks of one MPI world share under one agent.
type World struct {
	Job            string
	Number         int
	Folder         string // for Open MPI's files: the same for all the world's ranks on a host
	Oversubscribed bool   // the ranks must yield their CPUs when they wait

	describing sync.Mutex
	layouts    map[int]job.MPIWorld // of this world, and those that it has met

	mu        sync.Mutex
	connected map[int]*client
	committed map[int]encoder // as replies have it
}

const namespacePrefix = "muster-"

// Namespace names a world. Open MPI 5 hashes what comes before the @ to 16 bits, so the worlds of one job differ
// after it, where they cannot collide.
func Namespace(jobID string, world int) string {
	return namespacePrefix + jobID + "@" + strconv.Itoa(world)
}

// IsOurs reports whether a namespace is that of some job of muster's.
func IsOurs(namespace string) bool { return strings.HasPrefix(namespace, namespacePrefix) }

// numberOf returns the number of another world of the same job.
func (w *World) numberOf(namespace string) (int, bool) {
	number, err := strconv.Atoi(namespace[strings.LastIndex(namespace, "@")+1:])
	return number, err == nil && Namespace(w.Job, number) == namespace
}

// ServerVariables lead any rank on this host to the server at a port of the loopback address.
func ServerVariables(port int, host string) []string {
	return []string{
		"PMIX_SERVER_URI3=muster.0;tcp4://127.0.0.1:" + strconv.Itoa(port), "PMIX_HOSTNAME=" + host,
		"PMIX_GDS_MODULE=hash", "PMIX_SECURITY_MODE=native", "PMIX_BFROP_BUFFER_TYPE=PMIX_BFROP_BUFFER_NON_DESC",
		// Of a server before 3.2, a client would look for another world's data under that world, and not under its ranks.
		"PMIX_VERSION=3.2.0",
		// Open MPI 4 otherwise asks whether a launcher that it knows has started it, and runs alone if none has.
		"OMPI_MCA_schizo=ompi",
	}
}

// RankVariables tell a rank who it is.
func RankVariables(jobID string, world, rank int) []string {
	return []string{"PMIX_NAMESPACE=" + Namespace(jobID, world), "PMIX_RANK=" + strconv.Itoa(rank)}
}

// OneHostVariable is for a job on one host. Two worlds there talk by TCP, and Open MPI 5, which asks the kernel for a
// route between its own addresses, may find none.
const OneHostVariable = "OMPI_MCA_reachable=weighted"

// OversubscribedVariable is World.Oversubscribed for Open MPI 4, which does not ask the server.
const OversubscribedVariable = "OMPI_MCA_mpi_oversubscribe=1"
