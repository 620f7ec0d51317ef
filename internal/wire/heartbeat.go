package wire

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// How the ends of a link learn that the other is gone without a word.

// beats is how many heartbeats fit in a timeout.
const beats = 10

// ErrSilent ends a link whose peer has frozen, or is out of reach.
var ErrSilent = errors.New("silent")

type pulse struct {
	listening atomic.Bool // a read is under way
	heard     atomic.Bool
	sent      atomic.Pointer[heartbeat] // the latest
}

type heartbeat struct {
	at      time.Time
	timeout time.Duration
	lapse   time.Duration // the latest gap between heartbeats that was nearly as long as the timeout
	since   int           // heartbeats since then
}

// next is the heartbeat that would follow now.
func (h heartbeat) next() heartbeat {
	if gap := time.Since(h.at); gap > h.timeout*(beats-3)/beats {
		h.lapse, h.since = gap, 0
	} else if h.since++; h.since > beats {
		h.lapse = 0
	}
	h.at = time.Now()
	return h
}

// listener notes that bytes arrive, so that a peer in the middle of a large body does not count as silent.
type listener struct {
	io.Reader
	*pulse
}

func (l listener) Read(p []byte) (int, error) {
	l.listening.Store(true)
	n, err := l.Reader.Read(p)
	l.heard.Store(true)
	l.listening.Store(false)
	return n, err
}

// SendHeartbeats sends heartbeats for a peer that will Watch with this timeout.
func (c *Conn) SendHeartbeats(timeout time.Duration) {
	c.pulse.sent.Store(&heartbeat{at: time.Now(), timeout: timeout})
	go c.everyBeat(timeout, func() {
		c.pulse.sent.Store(new(c.pulse.sent.Load().next()))
		c.Send(Frame{Message: ping{}})
	})
}

// RecentStall says for how long this process has just stood still, if that may have made the peer give it up. Call it
// after SendHeartbeats.
func (c *Conn) RecentStall() time.Duration { return c.pulse.sent.Load().next().lapse }

// Watch aborts the link when the peer is silent for timeout. It counts beats rather than reading the clock, so time
// that this process spends suspended does not count, nor time in which nobody is in Receive.
func (c *Conn) Watch(timeout time.Duration) {
	c.watch(timeout, func() bool { return c.pulse.heard.Swap(false) || !c.pulse.listening.Load() })
}

// WatchHost aborts a TCP link when the peer's machine acknowledges nothing for timeout. The peer itself may be
// suspended. It needs SendHeartbeats, so that there is something to acknowledge.
func (c *Conn) WatchHost(timeout time.Duration) {
	socket, isTCP := c.socket().(*net.TCPConn)
	if !isTCP {
		return
	}
	var before uint64
	c.watch(timeout, func() bool {
		acknowledged, owing := acknowledgements(socket)
		moved := acknowledged != before
		before = acknowledged
		return moved || !owing
	})
}

func (c *Conn) watch(timeout time.Duration, alive func() bool) {
	missed := 0
	go c.everyBeat(timeout, func() {
		if missed++; alive() {
			missed = 0
		} else if missed == beats-1 {
			c.Abort(fmt.Errorf("%w for %s", ErrSilent, timeout))
		}
	})
}

func (c *Conn) everyBeat(timeout time.Duration, f func()) {
	ticker := time.NewTicker(timeout / beats)
	defer ticker.Stop()
	for {
		select {
		case <-c.done:
			return
		case <-ticker.C:
			f()
		}
	}
}
