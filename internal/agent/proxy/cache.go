package proxy

import (
	"maps"
	"slices"

	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// In one attempt, the ranks' addresses do not change, nor do the keys of proto.LinksSpace. PMI promises no new value
// before its next barrier. The first rank to ask for such a thing asks the leader, and the others share the reply.

type cacheKey struct {
	space proto.Space
	key   string
}

// peersKey stands for the reply to Locate. No store has its space.
var peersKey = cacheKey{space: "peers"}

type entry struct {
	key     cacheKey
	reply   *wire.Frame  // nil until the leader has answered
	first   wire.Frame   // the request that was sent to the leader
	sharing []wire.Frame // those that wait for its reply
}

func (g *gang) read(f wire.Frame) {
	key := peersKey
	get, isGet := f.Message.(proto.Get)
	if isGet {
		key = cacheKey{get.Space, string(get.Key)}
	}
	e := g.cache[key]
	f.Body = nil
	switch {
	case isGet && get.Space != proto.LinksSpace && get.Space != proto.PMISpace, g.fetches[callOf(f)] != nil:
		g.forward(f)
	case e == nil:
		e = &entry{key: key, first: f}
		g.cache[key], g.fetches[callOf(f)] = e, e
		g.forward(f)
	case e.reply != nil:
		g.toClient(wire.Frame{Message: e.reply.Message, Body: e.reply.Body, Client: f.Client, Call: f.Call})
	case isGet && get.Now != e.first.Message.(proto.Get).Now: // only one of the two would wait
		g.forward(f)
	default:
		e.sharing = append(e.sharing, f)
	}
}

// fetched shares a reply, if it is one that others wait for.
func (g *gang) fetched(reply wire.Frame) {
	e := g.fetches[callOf(reply)]
	if e == nil {
		return
	}
	delete(g.fetches, callOf(reply))
	value, err := reply.Body.Read()
	switch reply.Message.(type) {
	case proto.OK, proto.Peers:
		if err == nil {
			e.reply = &wire.Frame{Message: reply.Message, Body: wire.Bytes(value)}
		}
	}
	sharing := e.sharing
	e.sharing = nil
	if e.reply == nil && g.cache[e.key] == e {
		delete(g.cache, e.key)
	}
	for _, f := range sharing {
		if e.reply == nil { // an error may be the first request's own, so each gets its own answer
			g.forward(f)
		} else {
			g.read(f)
		}
	}
}

// stopSharing sends the chosen requests to the leader after all, which knows what to say when they are cancelled.
func (g *gang) stopSharing(choose func(wire.Frame) bool) {
	for _, e := range g.fetches {
		for _, f := range e.sharing {
			if choose(f) {
				g.forward(f)
			}
		}
		e.sharing = slices.DeleteFunc(e.sharing, choose)
	}
}

// dropReads forgets the reads of a client that has gone. Those that shared one ask for themselves.
func (g *gang) dropReads(client uint32) {
	for call, e := range g.fetches {
		e.sharing = slices.DeleteFunc(e.sharing, func(f wire.Frame) bool { return f.Client == client })
		if call.Client == client {
			g.fetched(wire.Frame{Message: proto.Error{}, Client: client, Call: call.Number})
		}
	}
}

// invalidate leaves a fetch that is under way to be shared by those who have asked, but by nobody later.
func (g *gang) invalidate(key cacheKey) { delete(g.cache, key) }

func (g *gang) barrierPassed(space proto.Space) {
	if space == proto.PMISpace {
		maps.DeleteFunc(g.cache, func(key cacheKey, _ *entry) bool { return key.space == space })
	}
}
