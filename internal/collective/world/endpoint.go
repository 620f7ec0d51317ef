package world

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/port"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	envTransport = "MUSTER_TRANSPORT"
	envEncrypt   = "MUSTER_ENCRYPT"
)

// Listen opens the links now, not at the first collective. Ranks that join again and again then agree on how often they
// have, even if some of them make no call in between.
func (w *World) Listen(ctx context.Context) error {
	// Where the session has ended, rank 0 has come and gone already. That is no failure until a call needs it.
	if _, err := w.open(ctx); err != nil && w.Session.Err() == nil {
		return err
	}
	return nil
}

// open returns the endpoint, which the first call makes.
func (w *World) open(ctx context.Context) (*collective.Endpoint, error) {
	if w.bridge != nil {
		if err := w.awaitMembers(ctx); err != nil {
			return nil, err
		}
	}
	w.mu.Lock()
	endpoint := w.endpoint
	w.mu.Unlock()
	if endpoint != nil { // even if ctx has ended, so that the call fails its group and the other members hear of it
		return endpoint, nil
	}
	select {
	case w.opening <- struct{}{}:
		defer func() { <-w.opening }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if w.endpoint != nil { // only the token's holder writes it
		return w.endpoint, nil
	}
	config, err := w.configure(ctx)
	if err != nil {
		return nil, err
	}
	endpoint, err = collective.Open(ctx, config)
	if err != nil {
		return nil, err
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		endpoint.Close()
		return nil, client.ErrClosed
	}
	endpoint.BeginEpoch(w.task)
	if w.taskOver {
		endpoint.EndEpoch()
	}
	for task, cause := range w.aborts {
		endpoint.Abort(task, cause)
	}
	for _, rank := range w.lossOrder {
		endpoint.Fail(rank, w.gone[rank])
	}
	if w.dissolved != nil {
		endpoint.Dissolve(w.dissolved.Rank, *w.dissolved)
	}
	w.endpoint = endpoint
	return endpoint, nil
}

func (w *World) configure(ctx context.Context) (config collective.Config, err error) {
	store := client.Store{Session: w.Session, Space: proto.LinksSpace}
	config = collective.Config{
		Rank: w.Rank, Size: w.Size, Store: store, Quota: host.Quota(), OnWait: w.waiting, OnFinish: w.finished,
	}
	config.ForceTCP, config.Encrypt, err = transportOptions(w.getenv)
	if err != nil || w.Size == 1 {
		return config, err
	}
	peers, err := client.Ask[proto.Peers](ctx, w.Session, proto.Locate{})
	if err != nil {
		return config, err
	}
	config.Key = peers.Key
	config.Listen = func(host string) (net.Listener, error) { return port.Listen(host, 0, peers.Ports) }
	for _, block := range peers.Blocks {
		config.Hosts = append(config.Hosts, slices.Repeat([]string{block.Addr}, block.Count)...)
	}
	if w.opened == 0 { // a second try must not leave the peers' generation
		w.opened, err = store.Add(ctx, proto.OpenedKey(w.Rank), 1)
	}
	config.Generation = int(w.opened - 1)
	return config, err
}

func transportOptions(getenv func(string) string) (forceTCP, encrypt bool, err error) {
	switch value := getenv(envTransport); value {
	case "", "auto":
	case "tcp":
		forceTCP = true
	default:
		return false, false, fmt.Errorf("%s must be auto or tcp, not %q", envTransport, value)
	}
	if value := getenv(envEncrypt); value != "" {
		if encrypt, err = strconv.ParseBool(value); err != nil {
			return false, false, fmt.Errorf("%s must be 1 or 0, not %q", envEncrypt, value)
		}
	}
	return forceTCP, encrypt, nil
}

func (w *World) waiting(what string, missing []int) {
	w.Session.Send(wire.Frame{Message: proto.Waiting{What: what, Ranks: missing}})
}

func (w *World) finished() {
	if w.progress.Allow() {
		w.Session.Send(wire.Frame{Message: proto.Advanced{}})
	}
}
