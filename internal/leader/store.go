package leader

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// maxWaitBytes lets one client wait for a key of each of a million ranks.
const maxWaitBytes = 256 << 20

// space is one key space of an attempt. Only the loop writes to it, so its watches fire on the loop too.
type space struct {
	*store.Store
	barrier  barrier
	keyWaits map[*wait][]string
}

func newSpaces() map[proto.Space]*space {
	spaces := map[proto.Space]*space{}
	for _, name := range []proto.Space{proto.UserSpace, proto.PMISpace, proto.InitSpace, proto.LinksSpace} {
		spaces[name] = &space{store.New(), barrier{}, map[*wait][]string{}}
	}
	return spaces
}

func (a *attempt) space(name proto.Space) (*space, error) {
	if s := a.spaces[name]; s != nil {
		return s, nil
	}
	return nil, fmt.Errorf("there is no key space %.100q", name)
}

// wait is a request that could not be answered at once.
type wait struct {
	client    *client
	call      uint64
	since     time.Time
	inBarrier bool
	task      uint64 // in which it was made, if any
	// withdraw undoes the request, and says what it was still waiting for.
	withdraw func() proto.Error
	ended    func() // may be nil
}

func (c *client) await(call uint64, since time.Time) *wait {
	if c.waits == nil {
		c.waits = map[uint64]*wait{}
	}
	c.waits[call] = &wait{client: c, call: call, since: since}
	return c.waits[call]
}

// end reports whether the wait was still to be answered.
func (w *wait) end() bool {
	if w.client.waits[w.call] != w {
		return false
	}
	delete(w.client.waits, w.call)
	if w.ended != nil {
		w.ended()
	}
	return true
}

func (w *wait) answer(message any, body *wire.Blob) {
	if w.end() {
		w.client.send(wire.Frame{Message: message, Call: w.call, Body: body})
	}
}

func (c *client) checkWait(call uint64) error {
	switch {
	case c.waits[call] != nil:
		return proto.ErrCallInUse
	case len(c.waits) >= proto.MaxWaits:
		return fmt.Errorf("%d requests of this client are waiting already", proto.MaxWaits)
	}
	return nil
}

func (l *Leader) serveStore(c *client, f wire.Frame, name proto.Space) error {
	s, err := l.attempt.space(name)
	if err != nil {
		return err
	}
	switch m := f.Message.(type) {
	case proto.Set:
		if err := store.CheckSize(string(m.Key), f.Body.Len()); err != nil {
			return err
		}
		value, err := f.Body.Read()
		if err != nil {
			return err
		}
		if err := s.Set(string(m.Key), value); err != nil {
			return err
		}
		l.ack(c, f.Call)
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
		return l.attempt.awaitKeys(c, f.Call, name, []string{key}, "a key", func() *wire.Blob {
			value, _ := s.Get(key)
			return wire.Bytes(value)
		})
	case proto.Wait:
		keys := make([]string, len(m.Keys))
		for i, key := range m.Keys {
			keys[i] = string(key)
		}
		return l.attempt.awaitKeys(c, f.Call, name, keys, "keys", func() *wire.Blob { return nil })
	}
	return nil
}

func (a *attempt) awaitKeys(c *client, call uint64, name proto.Space, keys []string, what string, body func() *wire.Blob) error {
	if err := c.checkWait(call); err != nil {
		return err
	}
	bytes := 0
	for _, key := range keys {
		if err := store.CheckSize(key, 0); err != nil { // nobody could set it
			return err
		}
		bytes += store.WaitOverhead + len(key)
	}
	if c.waitBytes+bytes > maxWaitBytes {
		return fmt.Errorf("the keys that this client waits for would take more than %d bytes", maxWaitBytes)
	}
	s, w := a.spaces[name], c.await(call, time.Now())
	s.keyWaits[w] = keys
	c.waitBytes += bytes
	w.ended = func() {
		delete(s.keyWaits, w)
		c.waitBytes -= bytes
		a.timeline.waitedInStore(w, name, what)
	}
	cancel := s.Watch(keys, func() { w.answer(proto.OK{}, body()) })
	w.withdraw = func() proto.Error {
		cancel()
		return proto.Error{Kind: proto.KindTimeout, Message: "nobody has set " + quoteKeys(s.Missing(keys))}
	}
	return nil
}

// countKeyWaits counts the waits in a framework's store too.
func (a *attempt) countKeyWaits() int {
	count := len(a.frameworkWaits())
	for _, s := range a.spaces {
		count += len(s.keyWaits)
	}
	return count
}

func (a *attempt) failKeyWaits(why proto.Error) {
	for _, s := range a.spaces {
		for w := range s.keyWaits {
			w.withdraw()
			w.answer(why, nil)
		}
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
