package job

import (
	"cmp"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
)

// raiseWindow: a rank that began a traceback this shortly before another failed may be dying of it. An older
// traceback was handled.
const raiseWindow = 10 * time.Second

// readingLag is how much later than another a traceback may be read on a busy machine, though it was written first.
const readingLag = 250 * time.Millisecond

// suspicion ranks the explanations for a failed attempt, the strongest first.
type suspicion int

const (
	proven    suspicion = iota // failed by itself, for a reason of its own; or left while it was needed
	hung                       // raised an error of its own, and was stopped before it got to exit
	leftEarly                  // exited with 0 before the others lost touch with a peer
	victim                     // only reports a lost peer
	innocent
)

type record struct {
	Exit
	onset    time.Time // on the leader's clock
	lostPeer bool
	needed   bool
}

// evidence gathers how the processes of one attempt ended, and finds the first cause.
type evidence struct {
	size, live int
	exits      map[int]*record
	raised     map[int]time.Time // the latest traceback of each rank that still runs
	late       RankSet           // workers that were not ready in time

	firstProven  *record
	firstFailure *record // of those that muster had not stopped
}

func newEvidence(size int) *evidence {
	return &evidence{size: size, live: size, exits: map[int]*record{}, raised: map[int]time.Time{}}
}

// add notes an exit, and reports whether it is news.
func (e *evidence) add(exit Exit, now time.Time) bool {
	if e.exits[exit.Rank] != nil || exit.Rank >= e.size {
		return false
	}
	if exit.Rank >= 0 {
		e.live--
	}
	delete(e.raised, exit.Rank)
	r := &record{Exit: exit, onset: now.Add(-exit.Ago), lostPeer: lastwords.Classify(exit.Tail) != lastwords.Own}
	e.exits[exit.Rank] = r
	e.weigh(r)
	return true
}

// amend takes in the rest of a process's stderr, which a slow reader may have held up.
func (e *evidence) amend(exit Exit, now time.Time) {
	if r := e.exits[exit.Rank]; r != nil && r.Tail != exit.Tail {
		if exit.Raised && !r.Raised {
			r.onset = slices.MinFunc([]time.Time{r.onset, now.Add(-exit.Ago)}, time.Time.Compare)
		}
		r.Exit, r.lostPeer = exit, lastwords.Classify(exit.Tail) != lastwords.Own
	}
}

func (e *evidence) need(rank int) {
	if r := e.exits[rank]; r != nil {
		r.needed = true
		e.weigh(r)
	}
}

func (e *evidence) weigh(r *record) {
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
	if other.lostPeer { // which had a cause, so a close order of reading counts for nothing
		return r.onset.Before(other.onset.Add(readingLag))
	}
	return r.onset.Before(other.onset)
}

func (e *evidence) suspect(r *record) suspicion {
	switch {
	case r.Lost:
		return innocent
	case r.failedByItself() && r.lostPeer && r.Signal != syscall.SIGKILL:
		return victim
	case r.failedByItself(), r.needed:
		return proven
	case r.Stopped && r.Raised && !r.lostPeer && e.firstFailure != nil && r.precedes(e.firstFailure):
		return hung
	case !r.Stopped && r.Rank >= 0 && e.firstFailure != nil:
		return leftEarly
	}
	return innocent
}

func (e *evidence) troubled() bool {
	return e.firstFailure != nil || e.firstProven != nil || e.late != nil
}

func (e *evidence) provenFailure() bool { return e.firstProven != nil }

// failedOtherThanBy reports whether the attempt has failed in a way that this signal does not explain.
func (e *evidence) failedOtherThanBy(signal syscall.Signal) bool {
	return e.firstProven != nil && e.firstProven.Status() != 128+int(signal)
}

// conclusive reports whether waiting longer could not change the verdict.
func (e *evidence) conclusive() bool {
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

// culprit returns the first cause, or nil if nothing went wrong.
func (e *evidence) culprit() (*record, suspicion) {
	var best *record
	for _, r := range e.exits {
		if e.suspect(r) == innocent {
			continue
		}
		if best == nil || cmp.Or(cmp.Compare(e.suspect(r), e.suspect(best)), r.onset.Compare(best.onset), r.Rank-best.Rank) < 0 {
			best = r
		}
	}
	if best == nil {
		return nil, innocent
	}
	return best, e.suspect(best)
}

func (e *evidence) running() RankSet {
	return RanksWhere(e.size, func(rank int) bool { return e.exits[rank] == nil })
}
