package job

import (
	"fmt"
	"slices"
	"time"
)

// Exit statuses of muster's own.
const (
	ExitUsage         = 2
	ExitTimeout       = 124
	ExitInternal      = 125
	ExitNotExecutable = 126
	ExitNotFound      = 127
)

// Reason is the kind of a verdict.
type Reason string

const (
	ReasonOK       Reason = "ok"
	ReasonRank     Reason = "rank"
	ReasonDriver   Reason = "driver"
	ReasonNodeLost Reason = "node_lost"
	ReasonCheck    Reason = "check"
	ReasonTimeout  Reason = "timeout"
	ReasonSignal   Reason = "signal"
	ReasonInternal Reason = "internal"
)

// Verdict says why a job, or one attempt of its gang, ended. Package diagnose finds it.
type Verdict struct {
	ExitCode int
	Reason   Reason
	Role     string // the gang that it is about, if it is about one
	Attempt  int
	Term     int // of the leader whose verdict it is: 1 for the first, and 0 if it is no leader's
	Culprit  *Exit
	Missing  RankSet  // who did not come in time
	Lines    []string // for people: at most 12, and none for a success
	Stacks   []string // of a hang or a timeout
	Replaced RankSet  // if only these ranks then started again

	// Only a job's verdict has these.
	Ranks    []Exit    // how each rank of each gang's last attempt ended
	Attempts []Verdict // oldest first
}

func (v Verdict) String() string { return fmt.Sprintf("%s, status %d", v.Reason, v.ExitCode) }

// Of makes a verdict one about a gang, unless it is about one already.
func (v Verdict) Of(role string) Verdict {
	if v.Role == "" {
		v.Role, v.Lines = role, slices.Clone(v.Lines)
		if len(v.Lines) > 0 {
			v.Lines[0] = About(role, v.Lines[0])
		}
	}
	return v
}

// Holdup is what the ranks' own records and stacks show of a wait that has failed.
type Holdup struct {
	Line     string  // who waited for whom; empty if they do not show that
	Suspects RankSet // at the end of the chain
	Mismatch bool    // they called another collective than the rest
	Stacks   []string
	StackOf  map[int]string
}

func (h Holdup) String() string { return "suspects " + h.Suspects.String() }

// Failure is the verdict for an error of muster's own.
func Failure(exitCode int, err error) Verdict {
	reason := ReasonInternal
	if exitCode == ExitTimeout {
		reason = ReasonTimeout
	}
	return Verdict{ExitCode: exitCode, Reason: reason, Lines: []string{err.Error()}}
}

// Span writes a duration as briefly as a person would.
func Span(d time.Duration) string {
	switch {
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < time.Minute:
		return d.Round(100 * time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}
