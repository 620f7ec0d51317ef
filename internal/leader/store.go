package leader

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster/internal/job"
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
	keyWaits map[*wait]keyRequest
}

// keyRequest is a Get or a Wait.
type keyRequest struct {
	space proto.Space
	keys  []string
	get   bool
}

func newSpace() *space { return &space{store.New(), barrier{}, map[*wait]keyRequest{}} }

func newSpaces() map[proto.Space]*space {
	spaces := map[proto.Space]*space{}
	for _, name := range []proto.Space{proto.UserSpace, proto.PMISpace, proto.InitSpace, proto.LinksSpace} {
		spaces[name] = newSpace()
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

func (g *gang) serveStore(c *client, f wire.Frame, name proto.Space) error {
	s, err := g.attempt.space(name)
	if err != nil {
		return err
	}
	return g.serveSpace(c, f, s, name)
}

func (g *gang) serveSpace(c *client, f wire.Frame, s *space, name proto.Space) error {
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
		g.ack(c, f.Call)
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
		return g.awaitKeys(c, f.Call, s, keyRequest{name, []string{key}, true}, time.Now())
	case proto.Wait:
		keys := make([]string, len(m.Keys))
		for i, key := range m.Keys {
			keys[i] = string(key)
		}
		return g.awaitKeys(c, f.Call, s, keyRequest{name, keys, false}, time.Now())
	}
	return nil
}

func (g *gang) awaitKeys(c *client, call uint64, s *space, request keyRequest, since time.Time) error {
	keys := request.keys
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
	w := c.await(call, since)
	s.keyWaits[w] = request
	c.waitBytes += bytes
	w.ended = func() {
		delete(s.keyWaits, w)
		c.waitBytes -= bytes
		if c.Rank != job.Nobody {
			c.gang.timeline.waitedInStore(w, request.space, map[bool]string{true: "a key", false: "keys"}[request.get])
		}
	}
	cancel := s.Watch(keys, func() {
		var body *wire.Blob
		if request.get {
			value, _ := s.Get(keys[0])
			body = wire.Bytes(value)
		}
		w.answer(proto.OK{}, body)
	})
	w.withdraw = func() proto.Error {
		cancel()
		return proto.Error{Kind: proto.KindTimeout, Message: "nobody has set " + quoteKeys(s.Missing(keys))}
	}
	if g.finished {
		g.failVisitors()
	}
	return nil
}

// eachKeyWait visits the waits of the gang's clients, in whichever role's store.
func (g *gang) eachKeyWait(visit func(w *wait, owner *gang, in proto.Space)) {
	for _, owner := range g.gangs {
		for name, s := range owner.attempt.spaces {
			for w := range s.keyWaits {
				if w.client.gang == g {
					visit(w, owner, name)
				}
			}
		}
	}
}

// countKeyWaits counts those in the gang's own stores, a framework's too.
func (g *gang) countKeyWaits() int {
	count := len(g.attempt.frameworkWaits())
	g.eachKeyWait(func(_ *wait, owner *gang, _ proto.Space) {
		if owner == g {
			count++
		}
	})
	return count
}

func (w *wait) fail(why proto.Error) {
	w.withdraw()
	w.answer(why, nil)
}

func (g *gang) failKeyWaits(why proto.Error) {
	g.eachKeyWait(func(w *wait, _ *gang, _ proto.Space) { w.fail(why) })
}

// carryKeyWaits has the clients of other roles wait on in the new attempt's store, where the key is yet to be set.
func (g *gang) carryKeyWaits(last *attempt) {
	for w, request := range last.spaces[proto.UserSpace].keyWaits {
		w.withdraw()
		w.end()
		if err := g.awaitKeys(w.client, w.call, g.attempt.spaces[proto.UserSpace], request, w.since); err != nil {
			w.client.reply(w.call, proto.AsError(err))
		}
	}
}

// failVisitors ends the waits in the store of a gang that has finished.
func (g *gang) failVisitors() {
	why := "nobody has set"
	if g.role.Kind == job.Program && g.attempt.began.IsZero() { // it ran under an earlier leader
		why = "its store was lost with the leader, so it lacks"
	}
	for _, s := range g.attempt.spaces {
		for w, request := range s.keyWaits {
			w.fail(proto.Error{Kind: proto.KindRankDied, Rank: job.Nobody, Message: fmt.Sprintf(
				"role %s has finished, and %s %s", g.role.Name, why, quoteKeys(s.Missing(request.keys)))})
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
