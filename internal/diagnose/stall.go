package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
)

func where(ranks []status.Rank, keep func(status.Rank) bool) (set job.RankSet) {
	for _, r := range ranks {
		if keep(r) {
			set = append(set, r.Rank)
		}
	}
	return set
}

func inState(ranks []status.Rank, state status.State) job.RankSet {
	return where(ranks, func(r status.Rank) bool { return r.State == state })
}

func are(set job.RankSet, what string) string {
	return fmt.Sprintf("%s %s %s", set.Named(), set.Agree("is", "are"), what)
}

// Stall says in one line what the ranks are doing, and who holds the others up, if it can tell.
func Stall(ranks []status.Rank) (line string, suspects job.RankSet) {
	if lost := inState(ranks, status.Unreachable); lost != nil {
		first := ranks[slices.IndexFunc(ranks, func(r status.Rank) bool { return r.State == status.Unreachable })]
		return are(lost, "out of reach: the agent on "+printable.Line(first.Host)+" does not answer"), lost
	}
	stopped := inState(ranks, status.Stopped)
	hold, found := LongestHold(ranks)
	for _, r := range ranks {
		// Unless the others wait for it, or for nobody in particular, its error was handled.
		if lingers(r) && (hold.For == nil || hold.For.Has(r.Rank)) {
			return lingering(r), job.RankSet{r.Rank}
		}
	}
	if found && (hold.For != nil || stopped == nil) {
		chain := LongestChain(ranks)
		return chain.Line(ranks), chain.Roots
	}
	if stopped != nil {
		return are(stopped, "stopped"), stopped
	}

	asleep, exited := inState(ranks, status.Sleeping), inState(ranks, status.Exited)
	spinning := where(ranks, func(r status.Rank) bool { return r.SpinningIn != "" })
	working := where(ranks, func(r status.Rank) bool { return r.State == status.Running && r.SpinningIn == "" })
	var parts []string
	if working != nil {
		parts = append(parts, are(working, "running"))
	}
	if spinning != nil {
		library := ranks[slices.IndexFunc(ranks, func(r status.Rank) bool { return r.SpinningIn != "" })].SpinningIn
		parts = append(parts, are(spinning, "spinning in "+printable.Line(library)))
		if working == nil {
			suspects = asleep
		}
	}
	if asleep != nil {
		quiet := status.Seconds(1e18)
		for _, r := range ranks {
			if r.State == status.Sleeping {
				quiet = min(quiet, r.Silent)
			}
		}
		parts = append(parts, are(asleep, "asleep, and silent for "+quiet.String()))
	}
	if exited != nil {
		parts = append(parts, exited.Named()+exited.Agree(" has", " have")+" exited")
	}
	return strings.Join(parts, "; "), suspects
}

// LingerTime is how long a rank may live on after a traceback before it counts as stuck.
const LingerTime = 4 * time.Second

// lingers reports whether a rank has raised an error of its own, and seems stuck in its exit handlers, as in
// MPI_Finalize. One that computes, or waits for anything else, has handled the error.
func lingers(r status.Rank) bool {
	working := r.State == status.Running && r.SpinningIn == ""
	return r.Crash != nil && !working && (r.Wait == nil || r.Wait.AtExit) && lastwords.Classify(r.Crash.Tail) == lastwords.Own
}

func lingering(r status.Rank) string {
	return fmt.Sprintf("rank %d printed a traceback %s ago but has not exited (%s)", r.Rank, job.Span(r.Crash.Ago), lastwords.Gist(r.Crash.Tail))
}

// Lingering speaks of a rank whose traceback was the last thing that any of these ranks printed. If that is too fresh
// to tell, it says when to ask again.
func Lingering(ranks []status.Rank, rank int) (line string, again time.Duration) {
	at := slices.IndexFunc(ranks, func(r status.Rank) bool { return r.Rank == rank })
	if at < 0 || ranks[at].Crash == nil || lastwords.Classify(ranks[at].Crash.Tail) != lastwords.Own {
		return "", 0
	}
	ago := ranks[at].Crash.Ago
	if ago < LingerTime || slices.ContainsFunc(ranks, func(r status.Rank) bool { return r.Silent.Duration() < ago-LingerTime/2 }) {
		return "", LingerTime - ago
	}
	return lingering(ranks[at]), 0
}

// Unresponsive reports whether any rank is stopped, or out of reach.
func Unresponsive(ranks []status.Rank) bool {
	return slices.ContainsFunc(ranks, func(r status.Rank) bool { return r.State == status.Stopped || r.State == status.Unreachable })
}

// Progress reports whether any rank computes, or has printed within the time.
func Progress(ranks []status.Rank, within time.Duration) bool {
	return slices.ContainsFunc(ranks, func(r status.Rank) bool {
		alive := r.State == status.Running || r.State == status.Sleeping
		return r.State == status.Running && r.SpinningIn == "" || alive && r.Silent.Duration() < within
	})
}

// AllAwaitKeys reports whether every rank that is left has been asleep for so long, waiting for a key.
func AllAwaitKeys(ranks []status.Rank, atLeast time.Duration) bool {
	return !slices.ContainsFunc(ranks, func(r status.Rank) bool {
		waits := r.State == status.Sleeping && r.Wait != nil && r.Wait.Kind == status.ForKey && r.Wait.Seconds.Duration() >= atLeast
		return !waits && r.State != status.Exited
	})
}

// mostStackLines keeps a job whose ranks all differ from flooding the log.
const mostStackLines = 400

func stackLines(s status.Status) []string {
	lines := slices.DeleteFunc(s.Stacks(), func(line string) bool { return line == "" })
	return lines[:min(len(lines), mostStackLines)]
}

// Hang is the verdict on a gang that has shown no sign, as in "progress" or "heartbeat", for the timeout.
func Hang(s status.Status, view job.View, sign string, timeout time.Duration) job.Verdict {
	v := job.Failure(job.ExitTimeout, fmt.Errorf("no %s for %s: %s", sign, timeout, s.Diagnosis))
	v.Stacks = stackLines(s)
	_, suspects := Stall(s.Ranks)
	if at := slices.IndexFunc(s.Ranks, func(r status.Rank) bool { return suspects.Has(r.Rank) }); at >= 0 {
		r := s.Ranks[at]
		v.Culprit = &job.Exit{Process: view.Process(r.Rank), Host: r.Host, PID: r.PID, Hung: true}
		if r.Crash != nil {
			v.Culprit.Tail = r.Crash.Tail
		}
	}
	return v
}
