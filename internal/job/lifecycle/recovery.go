package lifecycle

import (
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

// A recovery replaces the dead ranks of a program while the others keep their memory. It needs all of them to be in
// their first call of a recoverable function, since that is where a new process will join them. The survivors are
// interrupted, and the next attempt begins when every rank is about to call the function again.

// explainTime is the least time that an error in the function waits for a death to explain it.
const explainTime = 5 * time.Second

// position is where a rank is, as to its recoverable function.
type position int

const (
	outside  position = iota
	inside            // or, in a recovery, on its way out
	returned          // it waits for the others to return too
	failed            // of another rank's trouble; it waits to hear whether to call the function again
	raising           // an error of its own
	starting          // a replacement that has yet to come to the function
	entering          // it waits for the recovery to be complete
	doomed            // it has been sent SIGKILL, in order to be replaced
)

// calls is what a gang's ranks have said of their recoverable function, since they all last started.
type calls struct {
	positions map[int]position
	counts    map[position]int // but for outside
	completed bool             // all ranks have returned from one
	firstErr  job.Leaving      // of those that have failed in this attempt
	cause     job.Verdict      // of the recovery under way
}

func (c *calls) move(rank int, to position) {
	if c.positions == nil {
		c.positions, c.counts = map[int]position{}, map[position]int{}
	}
	c.counts[c.positions[rank]]--
	c.counts[to]++
	c.positions[rank] = to
}

// forget takes a rank that has ended out of the counts.
func (c *calls) forget(rank int) {
	if c.positions != nil {
		c.move(rank, outside)
	}
}

func (c *calls) moveAll(ranks job.RankSet, to position) {
	for _, rank := range ranks {
		c.move(rank, to)
	}
}

// at lists the live ranks that are in any of the positions.
func (r *role) at(positions ...position) job.RankSet {
	return slices.DeleteFunc(r.evidence.Running(), func(rank int) bool { return !slices.Contains(positions, r.calls.positions[rank]) })
}

// release answers ranks that wait after their function. With again they stay ours to wait for.
func (m *Machine) release(r *role, ranks job.RankSet, again bool) {
	if len(ranks) == 0 {
		return
	}
	r.calls.moveAll(ranks, map[bool]position{true: inside, false: outside}[again])
	attemptFailed := !r.stoppable() && (r.cause != nil || r.evidence.Troubled())
	m.do(job.Release{Role: r.Name, Ranks: ranks, Again: again, Failed: attemptFailed})
}

func (m *Machine) entering(p job.Process) {
	r := m.member(p)
	switch {
	case r == nil || r.calls.positions[p.Rank] == doomed:
	case r.Kind != job.Program || !r.stoppable():
		m.do(job.Admit{Role: r.Name, Ranks: job.RankSet{p.Rank}, Plain: true})
	case r.phase == recovering:
		r.calls.move(p.Rank, entering)
	default:
		r.calls.move(p.Rank, inside)
		m.do(job.Admit{Role: r.Name, Ranks: job.RankSet{p.Rank}, Plain: !r.hasBudget()})
	}
}

func (m *Machine) leaving(e job.Leaving) {
	r := m.member(e.Process)
	if r == nil || r.calls.positions[e.Process.Rank] == doomed {
		return
	}
	rank := job.RankSet{e.Process.Rank}
	switch {
	case r.Kind != job.Program || !r.stoppable():
		m.release(r, rank, false)
	case e.Restart:
		r.calls.moveAll(rank, failed)
		r.failBy(diagnose.RestartAsked(e.Process, e.Error))
		m.stop(r, syscall.SIGTERM)
	case e.Error != "" && !diagnose.Secondary(e.Secondary, e.Error):
		m.release(r, rank, false)
		r.calls.moveAll(rank, raising)
		m.awaitDeath(r)
	case r.phase == recovering:
		m.release(r, rank, true)
	case e.Error == "":
		r.calls.moveAll(rank, returned)
	default:
		if r.calls.counts[failed] == 0 {
			r.calls.firstErr = e
		}
		r.calls.moveAll(rank, failed)
		m.awaitDeath(r)
	}
}

func (m *Machine) awaitDeath(r *role) {
	if r.explainBy.IsZero() && r.phase == running {
		r.explainBy = m.now.Add(max(explainTime, m.spec.FailGrace))
	}
}

// advanceCalls lets a running gang's ranks return once all have, and sees if some wait for one that has left with 0.
func (m *Machine) advanceCalls(r *role) {
	c, live := &r.calls, r.evidence.Live()
	switch {
	case c.counts[failed] > 0 && live < r.view.Size:
		r.evidence.Need(r.view.Process(r.evidence.Ended()[0]))
		m.becomeSettling(r)
	case c.counts[returned] > 0 && (c.counts[returned] == live || c.completed): // after which no recovery can follow
		c.completed = true
		m.release(r, r.at(returned), false)
	}
}

// unexplained acts on errors in the function after which no rank has died.
func (m *Machine) unexplained(r *role) {
	suspects := r.at(raising) // they have closed their links, and are stuck in their exit
	if len(suspects) == 0 && diagnose.TimedOut(r.calls.firstErr.Error) {
		suspects = r.at(inside)
	}
	if waiters := r.at(failed); len(waiters) > 0 && len(suspects) > 0 && m.canRecover(r) {
		m.becomeRecovering(r, diagnose.HeldUp(r.view, suspects, waiters, r.calls.firstErr.Error), suspects)
		return
	}
	r.calls.moveAll(r.at(raising), outside)
	m.release(r, r.at(failed), false)
	r.calls.completed = true // the ranks are no longer in step
}

// canRecover reports whether only the dead need to be replaced. If the program could expect that, it notes why not.
func (m *Machine) canRecover(r *role) bool {
	if r.Kind != job.Program || m.ending() || !r.hasBudget() || r.calls.positions == nil {
		return false
	}
	switch absent := r.at(outside); {
	case r.obstacle != "":
		r.whyRestart = r.obstacle
	case r.calls.completed:
		r.whyRestart = "the ranks are past their first call of a recoverable function"
	case len(absent) > 0:
		r.whyRestart = fmt.Sprintf("%s %s not in a recoverable function", absent.Named(), absent.Agree("is", "are"))
	default:
		return r.evidence.Live() > 0
	}
	return false
}

// becomeRecovering replaces the ranks that have ended, and has those that hold the others up killed and replaced.
func (m *Machine) becomeRecovering(r *role, cause job.Verdict, stuck job.RankSet) {
	dead := r.evidence.Ended()
	cause = cause.Of(r.Name)
	cause.Replaced = slices.Sorted(slices.Values(slices.Concat(dead, stuck)))
	m.record(r, cause)
	r.calls.cause = cause
	r.calls.cause.Attempt = r.view.Attempt
	m.become(r, recovering)
	r.target, r.cause, r.backBy = r.view.Attempt+1, nil, m.now.Add(m.spec.Grace)

	line := fmt.Sprintf("recovering (%d of %d): %s %s again", r.spent(), r.MaxRestarts, cause.Replaced.Named(), cause.Replaced.Agree("starts", "start"))
	if kept := slices.DeleteFunc(r.view.Ranks(), cause.Replaced.Has); len(kept) > 0 {
		line += fmt.Sprintf(", and %s %s", kept.Named(), kept.Agree("keeps its state", "keep their state"))
	}
	m.do(job.Notice{Lines: append(slices.Clip(cause.Lines), job.About(r.Name, line))})
	m.do(job.Interrupt{Role: r.Name, Cause: cause})
	m.doom(r, stuck)
	m.release(r, r.at(returned, failed), true)
	m.blameNode(r, cause)
}

// advanceRecovery starts the dead again as soon as their hosts are ready, and ends a program's recovery.
func (m *Machine) advanceRecovery(r *role) {
	first := r.view.Attempt < r.target
	switch {
	case !first && (r.Kind == job.Workers || r.evidence.Live() == r.view.Size):
		if r.Kind == job.Program && r.calls.counts[entering] == r.view.Size {
			m.becomeRecovered(r)
		}
	case r.obstacle != "" && r.Kind == job.Workers:
		m.opened(r)
	case r.obstacle != "":
		r.cause, r.whyRestart = &r.calls.cause, r.obstacle
		m.stop(r, syscall.SIGTERM)
	case m.hostsReady(r, append(job.RankSet{}, r.evidence.Ended()...)):
		m.replace(r, r.evidence.Ended())
		r.readyBy = m.now.Add(m.spec.StartTimeout)
		if r.Kind == job.Workers {
			m.awaitWorkers(r)
		}
	}
}

// replace moves on to a view in which these ranks are new.
func (m *Machine) replace(r *role, dead job.RankSet) {
	r.view = r.view.Replacing(r.target, dead)
	r.view.Plan = r.plan
	r.evidence, r.cause = diagnose.NewEvidence(r.view), nil
	r.calls.moveAll(dead, starting)
	m.do(job.Start{View: r.view, InPlace: true})
}

func (m *Machine) doom(r *role, ranks job.RankSet) {
	if len(ranks) > 0 {
		r.calls.moveAll(ranks, doomed)
		m.do(job.Signal{Role: r.Name, Signal: syscall.SIGKILL, Ranks: ranks})
	}
}

// diedInRecovery makes the death of a survivor part of the recovery under way. That of a replacement takes another.
func (m *Machine) diedInRecovery(r *role, exit job.Exit) {
	was, cause := r.calls.positions[exit.Rank], diagnose.Death(exit).Of(r.Name)
	r.calls.forget(exit.Rank)
	switch {
	case was == starting && exit.Status() <= 128:
		r.cause, r.whyRestart = &cause, fmt.Sprintf("the new %s ended before it came to the recoverable function", exit.Name())
		m.stop(r, syscall.SIGTERM)
	case exit.Incarnation == r.target && m.canRecover(r):
		m.becomeRecovering(r, cause, nil)
	case exit.Incarnation == r.target:
		r.cause = &cause
		m.stop(r, syscall.SIGTERM)
	default:
		m.alsoReplace(r, exit.Rank)
		if was != doomed {
			m.do(job.Notice{Lines: append(cause.Lines, exit.Name()+" starts again too")})
		}
	}
}

// alsoReplace adds a rank to the record of the recovery under way.
func (m *Machine) alsoReplace(r *role, rank int) {
	if cause := &r.calls.cause; !cause.Replaced.Has(rank) {
		cause.Replaced = slices.Sorted(slices.Values(append(slices.Clip(cause.Replaced), rank)))
		m.do(job.Record{Verdict: *cause})
	}
}

// replaceLaggards gives up on the survivors that have not come back within the grace.
func (m *Machine) replaceLaggards(r *role) {
	if late := r.at(inside, raising, outside); len(late) > 0 {
		m.do(job.Notice{Lines: []string{fmt.Sprintf("%s did not come back within %s, and %s again too",
			late.NamedIn(r.Name), m.spec.Grace, late.Agree("starts", "start"))}})
		m.doom(r, late)
	}
}

// becomeRecovered begins the next attempt.
func (m *Machine) becomeRecovered(r *role) {
	m.become(r, running)
	r.calls.moveAll(r.view.Ranks(), inside)
	m.do(job.Resume{Role: r.Name})
	m.do(job.Admit{Role: r.Name, Ranks: r.view.Ranks(), Plain: !r.hasBudget(), Recovered: true})
}
