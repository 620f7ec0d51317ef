// Package store is the key space through which ranks find each other. Its faces, c10d, httpkv and pmi, are the
// wire protocols that expose it.
//
// A new face is a subpackage that serves its protocol on a net.Listener, as httpkv does. Its framework's file in package
// framework starts it, on a listener that acl already guards, and gives the ranks its address. Nothing else changes.
package store

import (
	"bytes"
	"container/list"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
)

// The limits of one store, in bytes. The first two are those of PyTorch's TCPStore.
const (
	MaxKeySize   = 8 << 10
	MaxValueSize = 8 << 20
	MaxTotalSize = 1 << 30 // keys, values and queued items, with entryOverhead for each
)

// entryOverhead is roughly what an entry costs beyond its bytes. Counting it bounds a flood of empty values too.
const entryOverhead = 64

// WaitOverhead is roughly what a key that is waited for costs beyond its bytes, in a request and among the watchers.
// The store sets no limit on waits, so those who serve it count them.
const WaitOverhead = 160

// ErrLimit is wrapped by the error of a write that would exceed a limit. Such a write changes nothing.
var ErrLimit = errors.New("store limit exceeded")

// A Store maps keys to values, and separately to queues. It is safe for concurrent use and starts no goroutines.
//
// It copies the values that it is given. Those that it returns are shared: they never change, and callers must not
// change them.
type Store struct {
	mu       sync.Mutex
	values   map[string][]byte
	queues   map[string][][]byte   // never holds an empty queue
	watchers map[string]*list.List // of *watch, oldest first; never holds an empty list
	free     int                   // what is left of MaxTotalSize
}

// New returns an empty store.
func New() *Store {
	return &Store{
		values:   map[string][]byte{},
		queues:   map[string][][]byte{},
		watchers: map[string]*list.List{},
		free:     MaxTotalSize,
	}
}

// Get returns the key's value and whether it has one. An empty value counts.
func (s *Store) Get(key string) ([]byte, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, ok := s.values[key]
	return slices.Clip(value), ok
}

// Set gives the key a value.
func (s *Store) Set(key string, value []byte) error {
	value = bytes.Clone(value)
	return s.Update(key, func([]byte, bool) ([]byte, bool) { return value, true })
}

// Append extends the key's value, which starts empty.
func (s *Store) Append(key string, suffix []byte) error {
	return s.Update(key, func(old []byte, _ bool) ([]byte, bool) { return append(old, suffix...), true })
}

// Add adds delta to the decimal number under the key, which starts at 0, and returns the sum.
func (s *Store) Add(key string, delta int64) (int64, error) {
	var sum int64
	var refusal error
	err := s.Update(key, func(old []byte, present bool) ([]byte, bool) {
		var n int64
		if present {
			var err error
			if n, err = strconv.ParseInt(string(old), 10, 64); err != nil {
				refusal = fmt.Errorf("cannot add to key %.80q: its value %.40q is not a 64-bit integer", key, old)
				return nil, false
			}
		}
		sum = n + delta
		if (sum > n) != (delta > 0) {
			refusal = fmt.Errorf("cannot add %d to key %.80q: its value %d would overflow", delta, key, n)
			return nil, false
		}
		return strconv.AppendInt(nil, sum, 10), true
	})
	if err = errors.Join(refusal, err); err != nil {
		return 0, err
	}
	return sum, nil
}

// Update reads and writes a key in one step, as a compare-and-set needs. It calls change with the present value and,
// if change says to write, takes over the slice that it returns.
//
// change runs under the store's lock, so it must not call the store. It may append to old, but not alter or keep it.
func (s *Store) Update(key string, change func(old []byte, present bool) (value []byte, write bool)) error {
	var ready []*watch
	defer func() { notify(ready) }()
	s.mu.Lock()
	defer s.mu.Unlock()

	old, present := s.values[key]
	value, write := change(old, present)
	if !write {
		return nil
	}
	growth := len(value) - len(old)
	if !present {
		growth = footprint(key, value)
	}
	if err := s.reserve(key, value, growth); err != nil {
		return err
	}
	s.values[key] = value
	for s.watchers[key] != nil {
		ready = s.releaseOldest(key, ready)
	}
	return nil
}

// Delete removes the key's value, and reports whether it had one.
func (s *Store) Delete(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, present := s.values[key]
	if present {
		delete(s.values, key)
		s.free += footprint(key, value)
	}
	return present
}

// Len counts the keys that have a value.
func (s *Store) Len() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.values)
}

// Keys lists the keys that have a value, in no particular order.
func (s *Store) Keys() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.values))
}

func footprint(key string, value []byte) int { return entryOverhead + len(key) + len(value) }

// CheckSize refuses a key, or a value of this size, that no store would take.
func CheckSize(key string, valueSize int64) error {
	switch {
	case len(key) > MaxKeySize:
		return fmt.Errorf("%w: key %.40q has %d bytes, and the most is %d", ErrLimit, key, len(key), MaxKeySize)
	case valueSize > MaxValueSize:
		return fmt.Errorf("%w: the value for key %.80q has %d bytes, and the most is %d",
			ErrLimit, key, valueSize, MaxValueSize)
	}
	return nil
}

// reserve checks a write against the limits and accounts for the bytes that it adds.
func (s *Store) reserve(key string, value []byte, growth int) error {
	if err := CheckSize(key, int64(len(value))); err != nil {
		return err
	}
	if growth > s.free {
		return fmt.Errorf("%w: no room for key %.80q in the store's %d bytes", ErrLimit, key, MaxTotalSize)
	}
	s.free -= growth
	return nil
}
