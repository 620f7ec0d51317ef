package world

import (
	"time"

	"github.com/muster/muster/internal/wire/proto"
)

// dissolve fails every call, also one that waits only for survivors, since those will never make theirs.
func (w *World) dissolve(cause proto.Error) {
	w.lose(cause.Rank, cause)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.dissolved == nil {
		w.dissolved = &cause
	}
	if w.endpoint != nil {
		w.endpoint.Dissolve(cause.Rank, cause)
	}
}

// forgetLosses runs on the session's reader, so that a loss which follows a repair is kept.
func (w *World) forgetLosses() {
	w.mu.Lock()
	defer w.mu.Unlock()
	clear(w.gone)
	w.lossOrder, w.dissolved, w.firstLoss = nil, nil, time.Time{}
}

// Reset answers a [proto.Reset]. It closes every group but that of all ranks, whose next call makes new links.
func (w *World) Reset() {
	w.closeBridges(every)
	w.opening <- struct{}{}
	defer func() { <-w.opening }()
	w.mu.Lock()
	endpoint := w.endpoint
	w.endpoint, w.opened, w.named = nil, 0, map[string]*Group{worldName: w.all}
	w.mu.Unlock()
	w.all.opened.Store(nil)
	if endpoint != nil {
		endpoint.Close()
	}
}
