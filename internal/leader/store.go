package leader

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// serveStore handles a request to one of the attempt's key spaces. Only the loop writes to them, so their watches
// fire on the loop too.
func (l *Leader) serveStore(c *client, f wire.Frame, name proto.Space) error {
	s := l.attempt.spaces[name]
	if s == nil {
		return fmt.Errorf("there is no key space %q", name)
	}
	switch m := f.Message.(type) {
	case proto.Set:
		if err := store.CheckSize(string(m.Key), f.Body.Len()); err != nil {
			return err
		}
		value, err := f.Body.Read()
		if err == nil {
			err = s.Set(string(m.Key), value)
		}
		if err != nil {
			return err
		}
		c.reply(f.Call, proto.OK{})
	case proto.Add:
		sum, err := s.Add(string(m.Key), m.Delta)
		if err != nil {
			return err
		}
		c.reply(f.Call, proto.Sum{Value: sum})
	case proto.Get:
		key := string(m.Key)
		if _, present := s.Get(key); m.Now && !present {
			return proto.Error{Kind: proto.KindAbsent, Message: "no key " + strconv.Quote(key)}
		}
		s.await(l.storeWait(c, f.Call, name, "a key"), []string{key}, func() *wire.Blob {
			value, _ := s.Get(key)
			return wire.Bytes(value)
		})
	case proto.Wait:
		keys := make([]string, len(m.Keys))
		for i, key := range m.Keys {
			keys[i] = string(key)
		}
		s.await(l.storeWait(c, f.Call, name, "keys"), keys, func() *wire.Blob { return nil })
	case proto.Barrier:
		return l.arrive(name, c, f.Call)
	}
	return nil
}

func (l *Leader) storeWait(c *client, call uint64, name proto.Space, what string) *wait {
	w := c.await(call)
	if w.space = name; name == proto.UserSpace || name == proto.PMISpace {
		w.ended = func() { l.timeline.waited(c.rank, what, w.since) }
	}
	return w
}

func (s *space) await(w *wait, keys []string, body func() *wire.Blob) {
	w.bytes = keyBytes(keys)
	w.client.waitBytes += w.bytes
	w.missing = func() []string { return s.Missing(keys) }
	cancel := s.Watch(keys, func() { w.answer(proto.OK{}, body()) })
	w.withdraw = func() proto.Error {
		cancel()
		return proto.Error{Kind: proto.KindTimeout, Message: "nobody has set " + quoteKeys(w.missing())}
	}
}

func quoteKeys(keys []string) string {
	const most = 3
	var quoted []string
	for _, key := range keys[:min(most, len(keys))] {
		quoted = append(quoted, fmt.Sprintf("%.100q", key))
	}
	if len(keys) > most {
		quoted = append(quoted, fmt.Sprintf("and %d more", len(keys)-most))
	}
	if len(keys) == 1 {
		return "the key " + quoted[0]
	}
	return "the keys " + strings.Join(quoted, ", ")
}

// keyWaits lists the requests that wait for keys.
func (l *Leader) keyWaits() (waits []*wait) {
	for _, c := range l.clients {
		for _, w := range c.waits {
			if w.missing != nil {
				waits = append(waits, w)
			}
		}
	}
	return waits
}

func (l *Leader) failKeyWaits(why proto.Error) {
	for _, w := range l.keyWaits() {
		w.withdraw()
		w.answer(why, nil)
	}
}

// barrier holds the ranks that have arrived. One that arrives again, from another thread, is early for the next.
type barrier map[int][]*wait

func (l *Leader) arrive(name proto.Space, c *client, call uint64) error {
	b := l.attempt.spaces[name].barrier
	if c.rank < 0 {
		return errors.New("only a rank can enter the job's barrier")
	}
	if gone := l.attempt.gone; len(gone) > 0 {
		l.step(job.Needed{Rank: gone[0].Rank})
		return gone[0]
	}
	t := l.pool.current(c.rank)
	if t != nil && t.deserted != nil {
		return *t.deserted
	}
	w := l.storeWait(c, call, name, "a barrier")
	w.task = t
	w.withdraw = func() proto.Error {
		missing := b.missing(l.plan.Size)
		b.remove(w)
		return proto.Error{Kind: proto.KindTimeout, Ranks: missing, Message: fmt.Sprintf(
			"%s %s not reached the barrier", missing.Named(), missing.Agree("has", "have"))}
	}
	if b[c.rank] = append(b[c.rank], w); len(b) == l.plan.Size {
		l.attempt.watchdog.moved = l.attempt.watchdog.moved || !l.attempt.watchdog.beats
		for _, waits := range b {
			first := waits[0]
			b.remove(first)
			first.answer(proto.OK{}, nil)
		}
	}
	return nil
}

func (b barrier) remove(w *wait) {
	rank := w.client.rank
	if b[rank] = slices.DeleteFunc(b[rank], func(other *wait) bool { return other == w }); len(b[rank]) == 0 {
		delete(b, rank)
	}
}

// release fails the waits that choose accepts.
func (b barrier) release(why proto.Error, choose func(*wait) bool) {
	for _, waits := range b {
		for _, w := range slices.Clone(waits) {
			if choose(w) {
				b.remove(w)
				w.answer(why, nil)
			}
		}
	}
}

func (b barrier) missing(size int) job.RankSet {
	return job.RanksWhere(size, func(rank int) bool { return b[rank] == nil })
}
