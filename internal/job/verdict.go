package job

import (
	"fmt"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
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
	ReasonTimeout  Reason = "timeout"
	ReasonSignal   Reason = "signal"
	ReasonInternal Reason = "internal"
)

// Verdict says why a job ended.
type Verdict struct {
	ExitCode int
	Reason   Reason
	Culprit  *Exit
	Missing  RankSet  // who did not come in time
	Lines    []string // for people: at most 12, and none for a success
	Ranks    []Exit   // how each rank of the last attempt ended
}

// Failure is the verdict for an error of muster's own.
func Failure(exitCode int, err error) Verdict {
	reason := ReasonInternal
	if exitCode == ExitTimeout {
		reason = ReasonTimeout
	}
	return Verdict{ExitCode: exitCode, Reason: reason, Lines: []string{err.Error()}}
}

// SignalVerdict is the verdict of a job that a signal to muster ended.
func SignalVerdict(signal syscall.Signal) Verdict {
	line := "stopped by " + SignalName(signal)
	if signal == syscall.SIGPIPE {
		line = "stopped, because the reader of the output has closed its pipe"
	}
	return Verdict{ExitCode: 128 + int(signal), Reason: ReasonSignal, Lines: []string{line}}
}

// LeaderLostVerdict is what an agent concludes by itself when the leader is gone.
func LeaderLostVerdict(host, why string) Verdict {
	return Verdict{ExitCode: ExitInternal, Reason: ReasonNodeLost, Lines: []string{
		fmt.Sprintf("lost node 0 (%s), the leader: %s", host, why),
	}}
}

func nodeLostVerdict(share Share, why string) Verdict {
	v := Verdict{ExitCode: ExitInternal, Reason: ReasonNodeLost}
	node := fmt.Sprintf("lost node %d (%s)", share.Node.Index, share.Node.Host)
	if share.Count > 0 {
		node += ", with " + share.Ranks().Named()
		v.Culprit = &Exit{Rank: share.First, Host: share.Node.Host, Lost: true}
	}
	v.Lines = []string{node + ": " + why}
	return v
}

func driverVerdict(exit Exit, plan Plan, brokenPool *Verdict) Verdict {
	if !exit.Failed() {
		return Verdict{Reason: ReasonOK}
	}
	v := blame(exit, plan, exit.How())
	if brokenPool != nil {
		v.Lines = append(v.Lines, "its pool had broken: "+brokenPool.Lines[0])
	}
	return v
}

// blame begins a verdict against one process.
func blame(exit Exit, plan Plan, what string) Verdict {
	exit.Host = plan.ShareOf(exit.Rank).Node.Host
	v := Verdict{ExitCode: exit.Status(), Reason: ReasonRank, Culprit: &exit}
	switch exit.Rank {
	case Driver, Epilogue:
		v.Reason = ReasonDriver
	case Sidecar:
		v.Reason, v.ExitCode = ReasonInternal, ExitInternal
	}
	headline := fmt.Sprintf("%s (%s, pid %d) %s after %s", Who(exit.Rank), exit.Host, exit.PID, what, Span(exit.Ran))
	v.Lines = append([]string{headline}, lastwords.Of(exit.Tail)...)
	return v
}

func (e *evidence) verdict(plan Plan) Verdict {
	culprit, why := e.culprit()
	if culprit == nil {
		return Verdict{Reason: ReasonOK}
	}
	var v Verdict
	switch {
	case why == hung:
		v = blame(culprit.Exit, plan, "raised an error, did not exit, and was stopped")
	case culprit.Failed():
		v = blame(culprit.Exit, plan, culprit.How())
	case culprit.Unfinalized:
		v = blame(culprit.Exit, plan, "left early, with status 0 and without calling MPI_Finalize,")
	default:
		v = blame(culprit.Exit, plan, "left early, with status 0,")
	}
	if why == hung || !culprit.Failed() {
		v.ExitCode = 1
		if e.firstFailure != nil {
			v.ExitCode = e.firstFailure.Status()
		}
		if first := e.firstFailure; first != nil && first.Tail != "" { // this much is inferred, so show from what
			v.Lines = append(v.Lines, fmt.Sprintf("%s then failed: %s", Who(first.Rank), lastwords.Gist(first.Tail)))
		}
	}
	victims := RanksWhere(e.size, func(rank int) bool {
		r := e.exits[rank]
		return r != nil && r != culprit && (r.Failed() || r.Stopped)
	})
	if len(victims) > 0 {
		v.Lines = append(v.Lines, fmt.Sprintf("%s failed or %s stopped because of it", victims.Named(), victims.Agree("was", "were")))
	}
	return v
}

func (e *evidence) lateVerdict(plan Plan, timeout time.Duration) Verdict {
	first := e.exits[e.late[0]].Exit
	v := blame(first, plan, "hung while starting, and was stopped")
	v.ExitCode, v.Reason, v.Missing = ExitTimeout, ReasonTimeout, e.late
	v.Lines = append(v.Lines, fmt.Sprintf("%s %s not ready within %s", e.late.Named(), e.late.Agree("was", "were"), timeout))
	return v
}

func (e *evidence) outcomes(plan Plan) []Exit {
	var all []Exit
	for rank := range e.size {
		if r := e.exits[rank]; r != nil {
			exit := r.Exit
			exit.Host, exit.Tail = plan.ShareOf(rank).Node.Host, ""
			all = append(all, exit)
		}
	}
	return all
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
