package collective

import (
	"context"

	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/collective/reduce"
)

// window is how many frames of a message are sent before the first Credit. Each further frame needs one.
const window = 2

// Send sends data to a rank, which must Recv it with the same tag, type and length. Messages with one tag arrive in
// order. Send returns when data may be reused, which for a large message is not before its Recv has begun: two ranks
// that swap large messages must Send and Recv on different goroutines, or in opposite orders.
func (g *Group) Send(ctx context.Context, data []byte, t reduce.Type, to int, tag int64) error {
	var c call
	return c.message(ctx, g, &arguments{verb: message, bytes: len(data), t: t, root: to}, tag, func(peer []*link) *Error {
		chunk := peer[0].chunk()
		if chunk == 0 {
			c.blockedOn = peer[0]
			if err := c.await(func() bool { chunk = peer[0].chunk(); return chunk > 0 }); err != nil {
				return err
			}
			c.blockedOn = nil
		}
		for i := 0; i == 0 || i*chunk < len(data); i++ {
			if i >= window {
				c.header.Kind = frame.Credit
				if err := c.receiveInto(peer, nil); err != nil {
					return err
				}
			}
			c.header.Kind = frame.Message
			if err := c.send(peer[0], piece(data, i, chunk)); err != nil {
				return err
			}
		}
		return nil
	})
}

// Recv fills data with the next message that a rank sends with this tag.
func (g *Group) Recv(ctx context.Context, data []byte, t reduce.Type, from int, tag int64) error {
	c := call{receiver: true}
	return c.message(ctx, g, &arguments{verb: message, bytes: len(data), t: t, root: from}, tag, func(peer []*link) *Error {
		return c.receiveMessage(peer, data)
	})
}

func (c *call) receiveMessage(peer []*link, data []byte) *Error {
	for rest := data; ; {
		c.header.Kind = frame.Message
		payload, err := c.receive(peer, -1)
		if err != nil {
			return err
		}
		chunk := copy(rest, payload)
		peer[0].release()
		rest = rest[chunk:]
		if len(rest) == 0 {
			return nil
		}
		if len(rest) > (window-1)*chunk {
			c.header.Kind = frame.Credit
			if err := c.send(peer[0], nil); err != nil {
				return err
			}
		}
	}
}

// message runs body once no other call is sending, or receiving, with this peer and tag.
func (c *call) message(ctx context.Context, g *Group, a *arguments, tag int64, body func(peer []*link) *Error) error {
	c.header.Tag = tag
	if err := c.start(ctx, g, a); err != nil {
		return c.fail(err)
	}
	if a.root == g.me {
		return c.fail(c.invalid("a rank cannot send to itself"))
	}
	peer := g.links[a.root : a.root+1]
	l := peer[0]
	c.header.Root, c.header.Kind = 0, frame.Credit
	if c.receiver {
		// It may wait for long beside other calls, and should not be woken by all their traffic.
		c.header.Kind, c.watched = frame.Message, peer
	} else if lost := l.lost.Load(); lost != nil {
		return c.fail(c.gone(l.rank, lost.cause))
	}
	l.connect()

	incoming := c.header.Stream
	if !l.claim(incoming) {
		// The call ahead notices if the peer goes, and fails the group.
		if err := c.await(func() bool { return l.claim(incoming) }); err != nil {
			return c.fail(err)
		}
	}
	defer l.unclaim(incoming)
	return c.end(body(peer))
}
