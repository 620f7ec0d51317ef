package proto

import (
	"fmt"
	"syscall"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

func init() { wire.Register(Enter{}, Entered{}, Leave{}, Outcome{}, Interrupt{}, Reset{}) }

// A rank goes through these around each call of a recoverable function, all on one connection, which also has a Watch.
type (
	// Enter comes before each call. The reply is Entered, which in a recovery waits until every rank has come.
	Enter   struct{}
	Entered struct {
		Attempt   int
		Plain     bool // no recovery can follow, so the rank just calls the function, and sends no Leave
		Recovered bool // this ends a recovery, so a rank that enters for the first time is a replacement
	}
	// Leave comes after each call. The reply is an Outcome. Without an Error, it waits until every rank has returned.
	// It is refused if the attempt fails instead.
	Leave struct {
		Error     string `json:",omitempty"`
		Secondary bool   `json:",omitempty"` // by its type, the error only tells of another rank's trouble
		Restart   bool   `json:",omitempty"` // the ranks' state cannot be mended, for the reason in Error
	}
	// Outcome has the rank drop its groups and Enter again. Otherwise it returns, or raises, as the function did.
	Outcome struct{ Again bool }
	// Interrupt tells a watcher, with Call 0, that the attempt is over: calls that wait for other ranks must fail.
	// Until the next attempt has begun, the stores refuse everything.
	Interrupt struct {
		Role  string `json:",omitempty"`
		Cause Error
	}
)

// Interrupted is the error of the waits that a recovery ends.
func Interrupted(cause job.Verdict) Error {
	culprit := cause.Culprit
	switch {
	case culprit == nil:
		return Error{Kind: KindRankDied, Rank: cause.Replaced[0], Message: fmt.Sprintf("lost rank %d", cause.Replaced[0])}
	case culprit.Hung:
		return Departed(job.Exit{Process: culprit.Process, PID: -1, Signal: syscall.SIGKILL})
	}
	return Departed(*culprit)
}

// Reset comes to a worker between tasks, when its pool is repaired. It drops its groups, and sends Enlist again.
type Reset struct{ Attempt int }
