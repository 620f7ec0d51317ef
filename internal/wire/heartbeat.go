package wire

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// beats is how many heartbeats fit in a timeout.
const beats = 10

// ErrSilent ends a link whose peer has frozen, or is out of reach.
var ErrSilent = errors.New("silent")

type liveness struct {
	listening atomic.Bool // a read is under way
	heard     atomic.Bool
	sent      atomic.Pointer[heartbeat] // the latest
}

type heartbeat struct {
	at      time.Time
	timeout time.Duration
	stall   time.Duration // the latest gap between heartbeats that was nearly as long as the timeout
	since   int           // heartbeats since then
}

// next is the heartbeat that would follow now.
func (h heartbeat) next() heartbeat {
	h.since++
	if gap := time.Since(h.at); gap > h.timeout*(beats-3)/beats {
		h.stall, h.since = gap, 0
	} else if h.since > beats {
		h.stall = 0
	}
	h.at = time.Now()
	return h
}

// livenessReader notes that bytes arrive, so that a peer in the middle of a large body does not count as silent.
type livenessReader struct {
	io.Reader
	*liveness
}

func (l livenessReader) Read(p []byte) (int, error) {
	l.listening.Store(true)
	n, err := l.Reader.Read(p)
	l.heard.Store(true)
	l.listening.Store(false)
	return n, err
}

// SendHeartbeats sends heartbeats for a peer that will Watch with this timeout.
func (c *Conn) SendHeartbeats(timeout time.Duration) {
	c.liveness.sent.Store(&heartbeat{at: time.Now(), timeout: timeout})
	c.everyBeat(timeout, func() {
		c.liveness.sent.Store(new(c.liveness.sent.Load().next()))
		c.Send(Frame{Message: ping{}})
	})
}

// RecentStall says for how long this process was just suspended or starved of CPU, if that may have made the peer give
// it up. Call it after SendHeartbeats.
func (c *Conn) RecentStall() time.Duration { return c.liveness.sent.Load().next().stall }

// Watch aborts the link when the peer is silent for timeout. It counts beats rather than reading the clock, so time
// that this process spends suspended does not count, nor time in which nobody is in Receive.
func (c *Conn) Watch(timeout time.Duration) {
	c.watch(timeout, c.peerSpoke)
}

// peerSpoke also asks the kernel, because in a process that is short of CPU, timers run long before readers do.
func (c *Conn) peerSpoke() bool {
	socket, isTCP := c.socket().(*net.TCPConn)
	return c.liveness.heard.Swap(false) || !c.liveness.listening.Load() || isTCP && hasUnread(socket)
}

// WatchHost aborts a TCP link when the peer's host acknowledges nothing for timeout. The peer itself may be
// suspended. It needs SendHeartbeats, so that there is something to acknowledge.
func (c *Conn) WatchHost(timeout time.Duration) {
	socket, isTCP := c.socket().(*net.TCPConn)
	if !isTCP {
		return
	}
	var before uint64
	c.watch(timeout, func() bool {
		acknowledged, awaited := acknowledgements(socket)
		moved := acknowledged != before
		before = acknowledged
		return moved || !awaited
	})
}

func (c *Conn) watch(timeout time.Duration, alive func() bool) {
	missed := 0
	c.everyBeat(timeout, func() {
		missed++
		if alive() {
			missed = 0
		} else if missed == beats-1 {
			c.Abort(fmt.Errorf("%w for %s", ErrSilent, timeout))
		}
	})
}

// everyBeat calls f until the link ends. It keeps no goroutine, since a leader has two of these for each agent.
func (c *Conn) everyBeat(timeout time.Duration, f func()) {
	time.AfterFunc(timeout/beats, func() {
		select {
		case <-c.done:
		default:
			f()
			c.everyBeat(timeout, f)
		}
	})
}
