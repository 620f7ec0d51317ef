package collective

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/job"
)

// This file decides when a call must give up, and whom to blame.

// interrupted reports whether something on this rank has ended the call. It is cheap enough for every frame.
func (c *call) interrupted() bool {
	e, epoch := c.endpoint, c.header.Epoch
	if f := c.group.failure.Load(); f != nil && f.epoch == epoch {
		return true
	}
	if e.abortsBelow.Load() > epoch {
		if aborted, _ := e.aborted(epoch); aborted {
			return true
		}
	}
	return e.closed.Load() || e.dissolved.Load() != nil || e.epoch.Load() != epoch || c.ctx.Err() != nil
}

// interruption explains why interrupted is true.
func (c *call) interruption() *Error {
	e, epoch, me := c.endpoint, c.header.Epoch, c.endpoint.config.Rank
	if f := c.group.failure.Load(); f != nil && f.epoch == epoch {
		return f.err
	}
	aborted, cause := e.aborted(epoch)
	dissolved := e.dissolved.Load()
	switch {
	case e.closed.Load():
		return c.errorf(Closed, []int{me}, nil, "rank %d has closed its groups", me)
	case dissolved != nil:
		return c.gone(dissolved.rank, dissolved.cause)
	case aborted:
		return c.errorf(Aborted, nil, cause, "the task failed: %v", cause)
	case c.ctx.Err() == nil:
		return c.movedOn(me)
	}
	cause = context.Cause(c.ctx)
	if cause != c.ctx.Err() {
		cause = fmt.Errorf("%w: %w", c.ctx.Err(), cause)
	}
	if !errors.Is(c.ctx.Err(), context.DeadlineExceeded) {
		return c.errorf(Canceled, []int{me}, cause, "rank %d gave up: %v", me, cause)
	}
	if missing := c.missing(); len(missing) > 0 {
		return c.errorf(Timeout, missing, cause, "rank %d timed out waiting for %s", me, job.RankSet(missing).Named())
	}
	return c.errorf(Timeout, nil, cause, "rank %d ran out of time", me)
}

// waitError returns the reason why a wait, begun at start, can never end.
func (c *call) waitError(start time.Time) *Error {
	if c.interrupted() {
		return c.interruption()
	}
	err := c.peerFailure(start)
	// A peer that seems lost may only have given up because this rank could not make a link.
	for _, l := range c.watched {
		if cause := l.localFailure(); cause != nil && (c.needs(l) || err != nil && err.Reason == Gone) {
			return c.localFailure(cause)
		}
	}
	return err
}

func (c *call) peerFailure(start time.Time) *Error {
	// A peer's state is read before its frames are looked for, so that all it sent before reaching that state is seen.
	var err *Error
	stream := &c.header.Stream
	for _, l := range c.watched {
		needed := c.needs(l)
		var gone, movedOn bool
		var cause error
		if needed {
			gone, cause = l.gone(start)
			movedOn = l.movedOn(stream.Epoch)
		}
		failure := l.control(stream, frame.Failure)
		var other uint64
		if needed && c.number > 0 {
			other = l.conflictingGroup(stream)
		}
		needed = needed && (l == c.blockedOn || !l.has(stream))
		switch {
		case failure.Error != nil && (needed || 0 < failure.Call && failure.Call <= c.number):
			return failure.Error // a peer that says why is more likely a victim, and knows the culprit
		case !needed || err != nil:
		case other != 0:
			err = c.membershipMismatch(l, other)
		case movedOn:
			err = c.movedOn(l.rank)
		case gone && isLocal(cause):
			err = c.localFailure(cause)
		case gone:
			err = c.gone(c.firstLost(l, cause))
		}
	}
	return err
}

func (c *call) needs(l *link) bool {
	if c.number > 0 && !c.group.connected { // this rank has sent nothing, so no member can have finished
		return true
	}
	return l == c.blockedOn || slices.Contains(c.pending, l) || slices.Contains(c.pendingNext, l)
}

// firstLost picks the rank to blame for a peer that is gone. A peer that never sent a frame may itself have failed on
// losing another rank, with no link on which to say so. The member that was first reported lost is then blamed.
func (c *call) firstLost(l *link, cause error) (int, error) {
	if c.number == 0 || !l.silent() {
		return l.rank, cause
	}
	var first *loss
	for _, member := range c.watched {
		if lost := member.lost.Load(); lost != nil && lost.reported && (first == nil || lost.at.Before(first.at)) {
			first, l, cause = lost, member, lost.cause
		}
	}
	return l.rank, cause
}

func (c *call) errorf(reason Reason, ranks []int, cause error, format string, args ...any) *Error {
	return &Error{Reason: reason, Ranks: ranks, cause: cause, Text: c.String() + ": " + fmt.Sprintf(format, args...)}
}

// gone and movedOn say "lost rank", by which a job's verdict tells victims from the culprit.
func (c *call) gone(rank int, cause error) *Error {
	if cause == nil || cause == io.EOF {
		return c.errorf(Gone, []int{rank}, nil, "lost rank %d, which has died or left", rank)
	}
	if strings.HasPrefix(cause.Error(), fmt.Sprintf("lost rank %d,", rank)) {
		return c.errorf(Gone, []int{rank}, cause, "%v", cause)
	}
	return c.errorf(Gone, []int{rank}, cause, "lost rank %d: %v", rank, cause)
}

func (c *call) movedOn(rank int) *Error {
	return c.errorf(MovedOn, []int{rank}, nil, "lost rank %d, which ended its task without completing this call", rank)
}

// localFailure must not say "lost rank". It also frees the spare descriptor: a rank that has none left could not even
// accept its peers' connections in order to drop them, and they would wait for as long as it lives.
func (c *call) localFailure(cause error) *Error {
	_ = c.endpoint.spare.Close()
	me := c.endpoint.config.Rank
	return c.errorf(Local, []int{me}, cause, "rank %d failed locally: %v", me, cause)
}

// forPeers is the error that the other members get for this rank's.
func (c *call) forPeers(err *Error) *Error {
	if err.Reason != Local {
		return err
	}
	return c.errorf(Gone, err.Ranks, nil, "lost rank %d, which could not go on: %v", c.endpoint.config.Rank, err.cause)
}

func (c *call) invalid(format string, args ...any) *Error {
	me := c.endpoint.config.Rank
	return c.errorf(Invalid, []int{me}, nil, "on rank %d, %s", me, fmt.Sprintf(format, args...))
}

func (c *call) mismatch(l *link, theirs frame.Signature) *Error {
	me, mine := c.endpoint.config.Rank, describe(c.header.Signature)
	text := "rank %d called %s but rank %d called %s"
	if c.receiver || theirs.Verb == allToAll && c.header.Verb == allToAll {
		text = "rank %d expects %s but rank %d sent %s"
	}
	return &Error{
		Reason: Mismatch,
		Ranks:  []int{min(me, l.rank), max(me, l.rank)},
		Text:   fmt.Sprintf("calls in group %q do not match: "+text, c.group.name, me, mine, l.rank, describe(theirs)),
	}
}
