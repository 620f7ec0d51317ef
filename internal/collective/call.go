package collective

import (
	"context"
	"fmt"
	"strings"

	"github.com/muster/muster/internal/collective/cache"
	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/collective/reduce"
)

// A call is one operation in progress on this rank.
type call struct {
	ctx      context.Context
	endpoint *Endpoint
	group    *Group
	header   frame.Header // of the frames that it sends, and those that it expects
	number   uint64       // among the group's collectives in this epoch, from 1; 0 for a Send or Recv
	sent     uint         // frames
	receiver bool         // it is a Recv

	// What is being combined, and how. These differ from the header's in some steps of an average.
	element reduce.Type
	op      reduce.Op

	// The links that a wait depends on.
	watched     []*link // a failure of any of these ends it
	pending     []*link // these have yet to send in this round
	blockedOn   *link   // this one is too full to write to, if the wait is for that
	pendingNext []*link // these are read in the next step, so they too should have sent by now
}

func (c *call) String() string {
	what := describe(c.header.Signature)
	switch {
	case c.header.Verb == allToAll: // its size differs from peer to peer
		what = verbs[allToAll]
	case c.receiver:
		what = strings.Replace(what, verbs[message], "Recv", 1)
	}
	if c.header.Verb == message {
		what += fmt.Sprintf(" with tag %d", c.header.Tag)
	}
	return fmt.Sprintf("%s in group %q", what, c.group.name)
}

// send returns once the frame has left this process.
func (c *call) send(l *link, payload []byte) *Error {
	// A long call that never has to sleep must still notice its context.
	c.sent++
	if c.sent%16 == 0 && c.interrupted() {
		return c.interruption()
	}
	taken, flushed := l.write(&c.header, payload)
	if flushed {
		return nil
	}
	l.connect()
	c.pending, c.blockedOn = nil, l
	err := c.await(func() bool {
		if taken {
			return l.flush()
		}
		taken, flushed = l.write(&c.header, payload)
		return flushed
	})
	c.blockedOn = nil
	return err
}

// receive returns the payload of the next frame from pending[0], which the caller must release at once. The
// rest of pending are the links that it will read next. A negative length accepts any.
func (c *call) receive(pending []*link, length int) ([]byte, *Error) {
	l, stream := pending[0], &c.header.Stream
	h, payload := l.take(stream, c.spins())
	for h == nil {
		for _, l := range pending {
			l.connect()
		}
		c.pending = pending
		if err := c.await(func() bool { return l.has(stream) }); err != nil {
			return nil, err
		}
		h, payload = l.take(stream, 0)
	}
	if theirs := h.Signature; theirs != c.header.Signature || length >= 0 && len(payload) != length {
		l.release()
		return nil, c.mismatch(l, theirs)
	}
	return payload, nil
}

func (c *call) receiveInto(pending []*link, dst []byte) *Error {
	payload, err := c.receive(pending, len(dst))
	if err == nil {
		cache.CopyIn(dst, payload)
		pending[0].release()
	}
	return err
}

// fail fails the group, tells its members, and returns the group's first failure.
func (c *call) fail(err *Error) error {
	g, epoch := c.group, c.header.Epoch
	for {
		old := g.failure.Load()
		switch {
		case old != nil && old.epoch == epoch:
			return old.err
		case old != nil && old.epoch > epoch:
			return err
		case g.failure.CompareAndSwap(old, &failure{epoch, err}):
			c.endpoint.keepFailed(g, epoch)
			c.endpoint.wake(nil)
			if err.Reason != Closed { // the others see the links close
				message := control{Call: c.number, Error: c.forPeers(err)}
				c.endpoint.sendControl(g.others, &c.header.Stream, frame.Failure, message)
				c.linkToLeader()
			}
			if err.OtherGroup != 0 {
				c.failBothGroups(err)
			}
			return err
		}
	}
}
