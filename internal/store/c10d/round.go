package c10d

import (
	"bytes"
	"fmt"
	"strconv"

	"github.com/muster/muster/internal/store"
)

// A round is a key space. It lives for as long as it is current or has a client.
type round struct {
	*store.Store

	gates *store.Store // a barrier's waiters watch its key here, where the last arrival sets it for an instant

	members int
	broken  bool // a member has left
}

func newRound() *round { return &round{Store: store.New(), gates: store.New()} }

// rounds implements Options.Rounds.
type rounds struct {
	size    int
	current *round
}

func (r *rounds) join(member bool) *round {
	if member && r.size > 0 {
		if r.current.members == r.size || r.current.broken {
			r.current = newRound()
		}
		r.current.members++
	}
	return r.current
}

// compareSet returns what torch does: the value now stored or, if there is none, the expected one.
func (r *round) compareSet(key string, expected, desired []byte) ([]byte, error) {
	result := expected
	err := r.Update(key, func(old []byte, present bool) ([]byte, bool) {
		if bytes.Equal(old, expected) {
			result = desired
			return desired, true
		}
		if present {
			result = bytes.Clone(old)
		}
		return nil, false
	})
	return result, err
}

// add is laxer than Store.Add, as torch is: text after the number is ignored, and the sum wraps around.
func (r *round) add(key string, delta int64) (int64, error) {
	var n int64
	var notNumber error
	err := r.Update(key, func(old []byte, present bool) ([]byte, bool) {
		if present {
			n, notNumber = leadingInteger(old)
			if notNumber != nil {
				return nil, false
			}
		}
		return strconv.AppendInt(nil, n+delta, 10), true
	})
	if notNumber != nil {
		return 0, fmt.Errorf("cannot add to key %.80q: its value is not a 64-bit integer", key)
	}
	return n + delta, err
}

func leadingInteger(text []byte) (int64, error) {
	text = bytes.TrimLeft(text, " \t\n\v\f\r")
	rest := bytes.TrimLeft(bytes.TrimLeft(text, "+-"), "0123456789")
	return strconv.ParseInt(string(text[:len(text)-len(rest)]), 10, 64)
}

// openGate releases those who wait at the barrier.
func (r *round) openGate(key string) error {
	defer r.gates.Delete(key)
	return r.gates.Set(key, nil)
}
