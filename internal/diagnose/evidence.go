// Package diagnose finds who is to blame, and says so in words. Evidence goes in, and a culprit and sentences come
// out: for an attempt that failed (evidence.go, verdict.go), and for one that stands still (stall.go). The verdict,
// `muster status` and --hang-timeout all come here. It does no I/O and reads no clock.
//
// A new rule is a case of Evidence.suspect or of Stall. A new wording of a library's error goes into package lastwords.
package diagnose

import (
	"cmp"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/job"
)

const (
	// raiseWindow: a rank that began a traceback this shortly before another failed may be dying of it. An older
	// traceback was handled.
	raiseWindow = 10 * time.Second
	// readingLag is how much later than another a traceback may be read on a busy host, though it was written first.
	readingLag = 250 * time.Millisecond
	// signalLag is how long before an agent a rank may get the signal that an engine sends to every process.
	signalLag = 2 * time.Second
)

// suspicion ranks the explanations for a failed attempt, the strongest first.
type suspicion int

const (
	proven    suspicion = iota // failed for a reason of its own; or left while it was needed
	lingered                   // raised an error of its own, and was stopped before it got to exit
	leftEarly                  // exited with 0 before the others lost touch with a peer
	waiter                     // gave up waiting for a peer, which is then the suspect
	victim                     // only reports a lost peer
	innocent
)

type record struct {
	job.Exit
	onset  time.Time // when its trouble began, on the leader's clock
	words  lastwords.Kind
	needed bool
}

// Evidence gathers how the processes of one attempt ended.
type Evidence struct {
	view   job.View
	live   int
	exits  map[job.Process]*record
	raised map[job.Process]time.Time // the latest traceback of each process that still runs

	holdup  job.Holdup
	spawned bool // the members have peers in other roles

	firstProven  *record
	firstFailure *record // of those that muster had not stopped
}

// NewEvidence begins with every member of the view running.
func NewEvidence(view job.View) *Evidence {
	return &Evidence{view: view, live: view.Size, exits: map[job.Process]*record{}, raised: map[job.Process]time.Time{}}
}

// Add notes the exit of a member, or of a sidecar or spawned rank, and reports whether it is news.
func (e *Evidence) Add(exit job.Exit, now time.Time) bool {
	if e.exits[exit.Process] != nil {
		return false
	}
	if e.view.Has(exit.Process) {
		e.live--
	}
	delete(e.raised, exit.Process)
	r := &record{Exit: exit, onset: now.Add(-exit.Ago), words: lastwords.Classify(exit.Tail)}
	e.exits[exit.Process] = r
	e.weigh(r)
	return true
}

// Amend takes in the rest of a process's stderr, which a slow reader may have held up.
func (e *Evidence) Amend(exit job.Exit, now time.Time) {
	r := e.exits[exit.Process]
	if r == nil || r.Tail == exit.Tail {
		return
	}
	if began := now.Add(-exit.Ago); exit.Raised && !r.Raised && began.Before(r.onset) {
		r.onset = began
	}
	r.Tail, r.Raised, r.words = exit.Tail, exit.Raised, lastwords.Classify(exit.Tail)
}

// Raised notes that a process has begun a traceback.
func (e *Evidence) Raised(p job.Process, now time.Time) { e.raised[p] = now }

// Inspected notes what was seen inside the ranks just after one of them had given up.
func (e *Evidence) Inspected(holdup job.Holdup) { e.holdup = holdup }

// HasSpawned notes that the members have started more ranks.
func (e *Evidence) HasSpawned() { e.spawned = true }

// Need notes that a process which has ended was still needed.
func (e *Evidence) Need(p job.Process) {
	if r := e.exits[p]; r != nil {
		r.needed = true
		e.weigh(r)
	}
}

func (e *Evidence) weigh(r *record) {
	if r.failedByItself() && (e.firstFailure == nil || r.onset.Before(e.firstFailure.onset)) {
		e.firstFailure = r
	}
	if e.suspect(r) == proven && (e.firstProven == nil || r.onset.Before(e.firstProven.onset)) {
		e.firstProven = r
	}
}

func (r *record) failedByItself() bool { return r.Failed() && !r.Stopped && !r.Lost }

// precedes reports whether r's trouble may have caused the other's.
func (r *record) precedes(other *record) bool {
	if other.words != lastwords.Own { // something came before that, so r gets the benefit of the doubt
		return r.onset.Before(other.onset.Add(readingLag))
	}
	return r.onset.Before(other.onset)
}

func (e *Evidence) suspect(r *record) suspicion {
	// SIGKILL comes from outside, whatever the process had printed.
	excused := r.failedByItself() && r.Signal != syscall.SIGKILL && e.hasPeers()
	switch {
	case r.Lost:
		return innocent
	case excused && r.words == lastwords.Waiter:
		return waiter
	case excused && r.words == lastwords.Victim:
		return victim
	case r.failedByItself(), r.needed:
		return proven
	case r.Stopped && r.Raised && r.words == lastwords.Own && e.firstFailure != nil && r.precedes(e.firstFailure):
		return lingered
	case !r.Stopped && r.Rank != job.Nobody && e.firstFailure != nil && e.firstFailure.words != lastwords.Waiter:
		return leftEarly
	}
	return innocent
}

// hasPeers reports whether a rank may have waited for another, which in a named role may be of another role.
func (e *Evidence) hasPeers() bool {
	return e.view.Size > 1 || e.spawned || e.view.Ranks().Has(0) && job.Shown(e.view.Role) != ""
}

// Live counts the members that have not ended.
func (e *Evidence) Live() int { return e.live }

// Running lists them.
func (e *Evidence) Running() job.RankSet {
	return e.ranksWhere(func(r *record) bool { return r == nil })
}

// Ended lists the other members.
func (e *Evidence) Ended() job.RankSet {
	return e.ranksWhere(func(r *record) bool { return r != nil })
}

// ranksWhere passes nil for a rank that has not ended.
func (e *Evidence) ranksWhere(keep func(*record) bool) job.RankSet {
	return slices.DeleteFunc(e.view.Ranks(), func(rank int) bool { return !keep(e.exits[e.view.Process(rank)]) })
}

// Troubled reports whether the attempt has failed, even if only its victims are known so far.
func (e *Evidence) Troubled() bool { return e.firstFailure != nil || e.firstProven != nil }

// Proven reports whether a cause is known that nothing which happens later can explain.
func (e *Evidence) Proven() bool { return e.firstProven != nil }

// Precedes reports whether this attempt has a proven cause that began before any of the other's.
func (e *Evidence) Precedes(other *Evidence) bool {
	return e.Proven() && (!other.Proven() || e.firstProven.onset.Before(other.firstProven.onset))
}

// FailedBefore reports whether the attempt has failed in a way that a signal which comes now does not explain. An
// engine may signal the ranks too, and their deaths can be known before the signal is.
func (e *Evidence) FailedBefore(signal syscall.Signal, now time.Time) bool {
	r := cmp.Or(e.firstProven, e.firstFailure)
	if r == nil {
		return false
	}
	explained := r.Status() == 128+int(signal) || e.suspect(r) == victim
	return !explained || now.Sub(r.onset) > signalLag
}

// Conclusive reports whether waiting longer could not change the verdict.
func (e *Evidence) Conclusive() bool {
	if e.firstProven == nil || e.firstFailure == nil {
		return false
	}
	for _, at := range e.raised {
		if lead := e.firstProven.onset.Sub(at); lead > 0 && lead < raiseWindow {
			return false
		}
	}
	return true
}

// strongest returns the best explanation, or nil if nothing went wrong.
func (e *Evidence) strongest() *record {
	var best *record
	for _, r := range e.exits {
		if e.suspect(r) == innocent {
			continue
		}
		if best == nil || cmp.Or(cmp.Compare(e.suspect(r), e.suspect(best)), r.onset.Compare(best.onset), r.Rank-best.Rank) < 0 {
			best = r
		}
	}
	return best
}

// Exits lists how the members ended, without their last words.
func (e *Evidence) Exits() []job.Exit {
	var all []job.Exit
	for _, rank := range e.view.Ranks() {
		if r := e.exits[e.view.Process(rank)]; r != nil {
			exit := r.Exit
			exit.Tail = ""
			all = append(all, exit)
		}
	}
	return all
}

// TimedOut reports whether an error tells of a wait for another rank that was given up.
func TimedOut(text string) bool { return lastwords.Classify(text) == lastwords.Waiter }

// Secondary reports whether an error only tells of another rank's trouble. A rank knows muster's own errors
// by their type; those of other libraries are known by their words.
func Secondary(mustersOwn bool, text string) bool {
	return mustersOwn || lastwords.Classify(text) != lastwords.Own
}
