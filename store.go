package muster

import (
	"context"

	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Store is a role's key-value store, the same that `muster kv` uses. A restart empties it. A key has at most
// 8 KiB, a value 8 MiB, and all together 1 GiB.
type Store struct {
	remote client.Store
	group  *Group
}

// Of returns the store of another role of the job. A wait there outlasts that role's restarts.
func (s *Store) Of(role string) *Store {
	other := *s
	other.remote.Owner = proto.Owner(role)
	return &other
}

// Set gives the key a value.
func (s *Store) Set(ctx context.Context, key string, value []byte) error {
	return s.group.explain(s.remote.Set(ctx, key, value))
}

// Get waits until the key has a value, and returns it.
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	value, err := s.remote.Get(ctx, key)
	return value, s.group.explain(err)
}

// Add adds delta to the decimal number under the key, which starts at 0, and returns the sum.
func (s *Store) Add(ctx context.Context, key string, delta int64) (int64, error) {
	sum, err := s.remote.Add(ctx, key, delta)
	return sum, s.group.explain(err)
}

// Wait returns when all the keys have values.
func (s *Store) Wait(ctx context.Context, keys ...string) error {
	return s.group.explain(s.remote.Wait(ctx, keys...))
}
