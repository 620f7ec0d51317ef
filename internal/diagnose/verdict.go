package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
)

// Verdict names the first cause of a gang's failure.
func (e *Evidence) Verdict() job.Verdict {
	culprit := e.strongest()
	if culprit == nil {
		return job.Verdict{Reason: job.ReasonOK}
	}
	var v job.Verdict
	switch why := e.suspect(culprit); {
	case culprit.Role != e.view.Role && why == waiter: // the members' records do not say for whom
		v = blame(culprit.Exit, culprit.How())
	case e.holdup.Mismatch && (why == waiter || lastwords.Mismatch(culprit.Tail)):
		return e.holdupVerdict(culprit, "called another collective than the others")
	case why == waiter && e.holdup.Line != "":
		return e.holdupVerdict(culprit, "kept the others waiting")
	case why == waiter:
		return e.waitersVerdict(culprit)
	case why == lingered:
		v = e.infer(culprit, "raised an error, did not exit, and was stopped")
	case culprit.Failed():
		v = blame(culprit.Exit, culprit.How())
	case culprit.Unfinalized:
		v = e.infer(culprit, "left early, with status 0 and without calling MPI_Finalize,")
	default:
		v = e.infer(culprit, "left early, with status 0,")
	}
	var except job.RankSet
	switch {
	case culprit.Role == e.view.Role:
		except = job.RankSet{culprit.Rank}
	case culprit.Rank == job.Nobody: // a sidecar is muster's to provide
		v.Reason, v.ExitCode = job.ReasonInternal, job.ExitInternal
	default: // it was spawned
		v.Lines[0] = job.About(culprit.Role, v.Lines[0])
	}
	v.Lines = append(v.Lines, e.victims(except)...)
	return v
}

// blame begins a verdict against one process.
func blame(exit job.Exit, what string) job.Verdict {
	headline := fmt.Sprintf("%s (%s, pid %d) %s after %s", exit.Name(), exit.Host, exit.PID, what, job.Span(exit.Ran))
	return job.Verdict{
		ExitCode: exit.Status(), Reason: job.ReasonRank, Culprit: &exit,
		Lines: append([]string{headline}, lastwords.Of(exit.Tail)...),
	}
}

// infer blames a process that has no failing status of its own, and shows the failure that points to it.
func (e *Evidence) infer(culprit *record, what string) job.Verdict {
	v := blame(culprit.Exit, what)
	v.ExitCode = 1
	if first := e.firstFailure; first != nil {
		v.ExitCode = first.Status()
		if first.Tail != "" {
			v.Lines = append(v.Lines, fmt.Sprintf("%s then failed: %s", first.Name(), lastwords.Gist(first.Tail)))
		}
	}
	return v
}

func (e *Evidence) victims(except job.RankSet) []string {
	victims := e.ranksWhere(func(r *record) bool { return r != nil && !except.Has(r.Rank) && (r.Failed() || r.Stopped) })
	if len(victims) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("%s failed or %s stopped because of it", victims.Named(), victims.Agree("was", "were"))}
}

// waitersVerdict is for an attempt whose first failure was a timeout. The suspects are the ranks that the waiter
// names, or else those that never complained of a peer. Only if that leaves one is it blamed.
func (e *Evidence) waitersVerdict(first *record) job.Verdict {
	waiters := e.ranksWhere(func(r *record) bool { return r != nil && r.words == lastwords.Waiter })
	suspects := e.ranksWhere(func(r *record) bool { return r == nil || r.words == lastwords.Own })
	if running := e.ranksWhere(func(r *record) bool { return r == nil || r.words == lastwords.Own && r.Stopped }); len(running) > 0 {
		suspects = running // those that have finished may never have been needed
	}
	if named := job.RankSet(lastwords.Awaited(first.Tail)); named != nil {
		suspects = e.ranksWhere(func(r *record) bool { return r != nil && r.words != lastwords.Waiter && slices.Contains(named, r.Rank) })
	}
	timedOut := fmt.Sprintf("%s timed out waiting", waiters.Named())
	if len(suspects) == 1 {
		if culprit := e.exits[e.view.Process(suspects[0])]; culprit != nil {
			v := blame(culprit.Exit, "kept the others waiting, and "+ending(culprit.Exit))
			v.ExitCode = first.Status()
			v.Lines = append(v.Lines, timedOut+" for it: "+lastwords.Gist(first.Tail))
			v.Lines = append(v.Lines, e.victims(suspects)...)
			return e.withStack(v)
		}
	}
	if len(suspects) > 0 {
		timedOut += fmt.Sprintf("; %s had not, and may have held %s up", suspects.Named(), waiters.Agree("it", "them"))
	} else {
		timedOut += "; no rank stands out, so they may have waited for each other"
	}
	lines := []string{timedOut, fmt.Sprintf("the first was %s (%s, pid %d):", first.Name(), first.Host, first.PID)}
	return job.Verdict{ExitCode: first.Status(), Reason: job.ReasonRank, Lines: append(lines, lastwords.Of(first.Tail)...)}
}

// holdupVerdict is for a timeout or a mismatch that the ranks' own records explain.
func (e *Evidence) holdupVerdict(first *record, what string) job.Verdict {
	v := job.Verdict{Reason: job.ReasonRank, Stacks: e.holdup.Stacks}
	suspects, failure := e.holdup.Suspects, fmt.Sprintf("%s then failed: %s", first.Name(), lastwords.Gist(first.Tail))
	if first.words == lastwords.Waiter {
		waiters := e.ranksWhere(func(r *record) bool { return r != nil && r.words == lastwords.Waiter })
		failure = fmt.Sprintf("%s timed out waiting: %s", waiters.Named(), lastwords.Gist(first.Tail))
	}
	if len(suspects) == 1 && e.exits[e.view.Process(suspects[0])] != nil {
		culprit := e.exits[e.view.Process(suspects[0])].Exit
		v = blame(culprit, what+", and "+ending(culprit))
		v.Lines = v.Lines[:1] // what it has printed is beside the point
	}
	v.ExitCode, v.Lines = first.Status(), append(v.Lines, e.holdup.Line, failure)
	if v.Culprit != nil {
		v.Lines = append(v.Lines, e.victims(suspects)...)
	}
	return e.withStack(v)
}

// withStack puts the innermost calls of the culprit's main thread below the headline, as far as there is room.
func (e *Evidence) withStack(v job.Verdict) job.Verdict {
	const mostLines = 12
	v.Stacks = e.holdup.Stacks
	if v.Culprit == nil {
		return v
	}
	var frames []string
	for _, line := range strings.Split(e.holdup.StackOf[v.Culprit.Rank], "\n")[1:] {
		if !strings.HasPrefix(line, "  ") || len(v.Lines)+len(frames) >= mostLines-1 {
			break
		}
		frames = append(frames, printable.Line(line))
	}
	v.Lines = slices.Insert(v.Lines, 1, frames...)
	return v
}

func ending(exit job.Exit) string {
	if exit.Stopped {
		return "was stopped"
	}
	return exit.How()
}

// DriverVerdict is a success unless the role's one process failed by itself. broken says why its pool was, if it was.
func (e *Evidence) DriverVerdict(broken *job.Verdict) job.Verdict {
	if e.firstFailure == nil {
		return job.Verdict{Reason: job.ReasonOK}
	}
	v := blame(e.firstFailure.Exit, e.firstFailure.How())
	v.Reason = job.ReasonDriver
	if broken != nil {
		v.Lines = append(v.Lines, "its pool had broken: "+broken.Lines[0])
	}
	return v
}

// LateVerdict is for workers that were stopped because they were not ready in time.
func (e *Evidence) LateVerdict(late job.RankSet, timeout time.Duration) job.Verdict {
	v := blame(e.exits[e.view.Process(late[0])].Exit, "hung while starting, and was stopped")
	v.ExitCode, v.Reason, v.Missing = job.ExitTimeout, job.ReasonTimeout, late
	v.Lines = append(v.Lines, fmt.Sprintf("%s %s not ready within %s", late.Named(), late.Agree("was", "were"), timeout))
	return v
}

// Death is the verdict on one rank that was needed, and whose peers live on.
func Death(exit job.Exit) job.Verdict {
	if exit.Failed() {
		return blame(exit, exit.How())
	}
	v := blame(exit, "left early, with status 0,")
	v.ExitCode = 1
	return v
}

// HeldUp is the verdict on live ranks for which the others have waited in vain, until they failed with this error.
func HeldUp(view job.View, suspects, waiters job.RankSet, failure string) job.Verdict {
	first := suspects[0]
	return job.Verdict{
		ExitCode: 1, Reason: job.ReasonRank, Culprit: &job.Exit{Process: view.Process(first), Host: view.ShareOf(first).Node.Host, Hung: true},
		Lines: []string{fmt.Sprintf("%s kept %s waiting: %s", suspects.Named(), waiters.Named(), lastwords.Gist(failure))},
	}
}

// RestartAsked is the verdict on an attempt whose ranks have found that their state cannot be mended.
func RestartAsked(by job.Process, reason string) job.Verdict {
	return job.Verdict{ExitCode: 1, Reason: job.ReasonRank, Lines: []string{by.Name() + " cannot recover: " + lastwords.Gist(reason)}}
}

// NotBack is the verdict on a recovery that took too long.
func NotBack(late job.RankSet, timeout time.Duration) job.Verdict {
	v := job.Failure(job.ExitTimeout, fmt.Errorf("%s did not come to the recoverable function within %s", late.Named(), timeout))
	v.Missing = late
	return v
}

// Signalled is the verdict of a job that a signal to muster ended.
func Signalled(signal syscall.Signal) job.Verdict {
	line := "stopped by " + job.SignalName(signal)
	if signal == syscall.SIGPIPE {
		line = "stopped, because the reader of the output has closed its pipe"
	}
	return job.Verdict{ExitCode: 128 + int(signal), Reason: job.ReasonSignal, Lines: []string{line}}
}

// NodeLost is the leader's verdict on an agent that is gone. Its first rank stands for those that went with it.
func NodeLost(view job.View, share job.Share, why string) job.Verdict {
	v := job.Verdict{ExitCode: job.ExitInternal, Reason: job.ReasonNodeLost}
	node := fmt.Sprintf("lost node %d (%s)", share.Node.Index, share.Node.Host)
	if share.Count > 0 {
		node += ", with " + share.Ranks().Named()
		v.Culprit = &job.Exit{Process: job.Process{Role: view.Role, Rank: share.First}, Host: share.Node.Host, Lost: true}
	}
	v.Lines = []string{node + ": " + why}
	return v
}

// WhyGone adds a likely cause to what befell the link to an agent, which cannot tell of a kill that includes itself.
// A kill closes the link, so silence has another cause.
func WhyGone(why string, silent, oomGroup bool) string {
	if silent || !oomGroup {
		return why
	}
	return why + "; it may have run out of memory, for which its cgroup kills every process (memory.oom.group)"
}

// CheckFailed is the verdict on a host that is not fit to run ranks.
func CheckFailed(node job.Node, check job.Exit) job.Verdict {
	how := check.How()
	if check.Stopped {
		how = "had not ended after " + job.Span(check.Ran)
	}
	headline := fmt.Sprintf("node %d (%s) failed its check, which %s", node.Index, node.Host, how)
	return job.Verdict{ExitCode: job.ExitInternal, Reason: job.ReasonCheck, Lines: append([]string{headline}, lastwords.Of(check.Tail)...)}
}

// LeaderLost is what an agent or a client concludes by itself when the leader is gone.
func LeaderLost(host, why string) job.Verdict {
	return job.Verdict{ExitCode: job.ExitInternal, Reason: job.ReasonNodeLost, Lines: []string{
		fmt.Sprintf("lost node 0 (%s), the leader: %s", host, why),
	}}
}
