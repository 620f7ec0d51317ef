package world

import (
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Explain gives the error of a group's call the form that the job's own errors have, so that Go and Python each
// have one kind to translate: where a rank is gone, a task is over or time ran out, the result wraps a [proto.Error].
func (w *World) Explain(err error) error {
	failure, ok := errors.AsType[*collective.Error](err)
	if !ok {
		if ended := w.Session.Err(); ended != nil && errors.Is(err, ended) && !errors.Is(err, client.ErrClosed) {
			return explained{err, sessionLost(ended)}
		}
		return err
	}
	if w.bridge != nil && failure.Reason == collective.Gone { // the leader tells the others of that
		w.bridge.retired.Store(true)
	} else if w.bridge != nil {
		w.retire()
	}
	switch failure.Reason {
	case collective.Gone:
		rank := failure.Ranks[0]
		departure := w.departure(rank)
		if departure.Rank == job.Nobody { // the peer only went with its job
			return departure
		}
		if w.bridge != nil && departure.Kind != "" { // only the leader knows what becomes of the rank's role
			return w.aboutBridge(departure)
		}
		return explained{err, proto.Error{Kind: proto.KindRankDied, Rank: rank, ExitCode: departure.ExitCode}}
	case collective.Aborted, collective.MovedOn:
		return explained{err, proto.Error{Kind: proto.KindAborted}}
	case collective.Timeout:
		return explained{err, proto.Error{Kind: proto.KindTimeout, Ranks: failure.Ranks}}
	case collective.Closed:
		return fmt.Errorf("%w: %w", client.ErrClosed, err)
	}
	return err
}

// departure waits a little, since a rank's links close before its agent can say how it ended. It waits only once: a
// rank that has closed its groups may well live on.
func (w *World) departure(rank int) proto.Error {
	timeout, step := 250*time.Millisecond, time.Millisecond
	if w.bridge != nil { // the leader always tells, but may itself wait for the rank's exit
		timeout = 5 * time.Second
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.firstLoss.IsZero() {
		w.firstLoss = time.Now()
	}
	for w.gone[rank].Kind == "" && !w.closed && time.Since(w.firstLoss) < timeout {
		w.mu.Unlock()
		time.Sleep(step)
		w.mu.Lock()
	}
	return w.gone[rank]
}

type explained struct {
	error
	reply proto.Error
}

func (e explained) Unwrap() []error { return []error{e.reply, e.error} }
