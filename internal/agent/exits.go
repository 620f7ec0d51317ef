package agent

import (
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/job"
)

const (
	// lastWordsTime is how long the news of a failure waits for the rank's stderr, which a slow reader may hold up.
	lastWordsTime = 100 * time.Millisecond
	// lingerTime is how long a rank may live on after a traceback, amid silence, before the user is told.
	lingerTime = 4 * time.Second
)

// childEnded tells the leader of an exit.
func (g *gang) childEnded(c *child) {
	a, r := g.agent, g.rank(c.Rank)
	if r == nil { // the sidecar, which Clear kills unless it has ended by itself
		if !g.finishing {
			a.afterLastWords(c, func() { a.tell(job.Exited{Exit: c.report()}) })
		}
		return
	}
	r.mpi.amend(&r.Exit)
	// A shell reports the SIGKILL of its child as 137.
	if r.Status() == 128+int(syscall.SIGKILL) && !r.Stopped {
		if kills := host.OOMKills(); kills > g.oomKills {
			r.OutOfMemory, g.oomKills = true, g.oomKills+1
		}
	}
	if r.Stopped || !r.Failed() && !a.Spec.Mode.Pool() { // its words can wait for Cleared
		a.tell(job.Exited{Exit: r.Exit})
		return
	}
	a.afterLastWords(c, func() {
		exit := r.evidence()
		r.reported = exit.Tail
		a.tell(job.Exited{Exit: exit})
	})
}

// afterLastWords runs f on the loop once the child's stderr has been read.
func (a *Agent) afterLastWords(c *child, f func()) {
	if c.stderr == nil {
		f()
		return
	}
	timer := a.loop.After(lastWordsTime, f)
	go func() {
		if c.stderr.Flush(); timer.Stop() {
			a.loop.Post(f)
		}
	}()
}

// evidence is the rank's exit, with the traceback that torch recorded if its stderr has none.
func (r *rank) evidence() job.Exit {
	exit := r.report()
	if !exit.Failed() && !exit.Stopped {
		return exit
	}
	if traceback, at := r.place.RecordedError(); traceback != "" {
		if !exit.Raised {
			exit.Tail += "\n" + traceback[max(0, len(traceback)-16<<10):]
		}
		exit.Raised, exit.Ago = true, max(exit.Ago, time.Since(at))
	}
	return exit
}

// crashing is called, off the loop, when a rank begins a traceback.
func (r *rank) crashing() {
	a := r.gang.agent
	a.tell(job.Raised{Rank: r.Rank})
	if r.suspected.CompareAndSwap(false, true) {
		a.loop.After(lingerTime, r.checkLingering)
	}
}

// checkLingering speaks of a rank whose traceback was the last thing that any rank here printed. It is likely to be
// stuck in its exit handlers, as in MPI_Finalize, while the others wait for it.
func (r *rank) checkLingering() {
	a := r.gang.agent
	tail, crashed := r.tail.Read()
	if wait := lingerTime - time.Since(crashed); wait > 0 {
		a.loop.After(wait, r.checkLingering)
		return
	}
	if crashed.IsZero() || !r.ended.IsZero() || lastwords.Classify(tail) != lastwords.Own {
		r.suspected.Store(false)
		return
	}
	for _, other := range r.gang.ranks {
		if other.activity.Last().After(crashed.Add(lingerTime / 2)) {
			r.suspected.Store(false)
			return
		}
	}
	// It stays suspected, so this is said once.
	a.notice("waiting: rank %d printed a traceback %s ago but has not exited (%s)", r.Rank, job.Span(time.Since(crashed)), lastwords.Gist(tail))
}
