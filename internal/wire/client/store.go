package client

import (
	"context"

	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// Store is one key space of the job's store, with its barrier.
type Store struct {
	Session *Session
	Space   proto.Space
	Owner   proto.Owner
}

// Set gives the key a value.
func (s Store) Set(ctx context.Context, key string, value []byte) error {
	if err := store.CheckSize(key, int64(len(value))); err != nil {
		return proto.Refuse(err)
	}
	// The frame may still be queued when a cancelled call returns.
	_, err := s.Session.Call(ctx, proto.Set{Space: s.Space, Owner: s.Owner, Key: []byte(key)}, wire.Bytes(append([]byte(nil), value...)))
	return err
}

// Get waits for the key, and returns its value.
func (s Store) Get(ctx context.Context, key string) ([]byte, error) { return s.get(ctx, key, false) }

// GetNow does not wait.
func (s Store) GetNow(ctx context.Context, key string) ([]byte, error) { return s.get(ctx, key, true) }

func (s Store) get(ctx context.Context, key string, now bool) ([]byte, error) {
	f, err := s.Session.Call(ctx, proto.Get{Space: s.Space, Owner: s.Owner, Key: []byte(key), Now: now}, nil)
	defer f.Body.Release()
	if err != nil {
		return nil, err
	}
	value, err := f.Body.Read()
	return append([]byte{}, value...), err // within one process, it is the store's own
}

// Add adds to the number under the key, and returns the sum.
func (s Store) Add(ctx context.Context, key string, delta int64) (int64, error) {
	sum, err := Ask[proto.Sum](ctx, s.Session, proto.Add{Space: s.Space, Owner: s.Owner, Key: []byte(key), Delta: delta})
	return sum.Value, err
}

// Wait returns when all the keys are present.
func (s Store) Wait(ctx context.Context, keys ...string) error {
	request := proto.Wait{Space: s.Space, Owner: s.Owner}
	for _, key := range keys {
		request.Keys = append(request.Keys, []byte(key))
	}
	_, err := s.Session.Call(ctx, request, nil)
	return err
}

// Barrier returns when every rank has called it.
func (s Store) Barrier(ctx context.Context) error {
	_, err := s.Session.Call(ctx, proto.Barrier{Space: s.Space}, nil)
	return err
}
