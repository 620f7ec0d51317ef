package collective

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/collective/tcp"
)

const (
	systemCallCost = 64                    // in reads of shared memory
	shortPoll      = 10 * time.Millisecond // also how late a short wait may notice its context
	longAfter      = 50 * time.Millisecond
	longPoll       = 100 * time.Millisecond
	reportAfter    = time.Second
)

// spins is how often to look for a frame before giving up the CPU: a few microseconds' worth, and as long again as the
// peer may take to copy one of this call's frames.
func (c *call) spins() int {
	if c.endpoint.oversubscribed.Load() {
		return 0
	}
	return 1024 + int(min(c.header.Bytes, tcp.MaxPayload))/32
}

// await returns once ready does, or with the reason why it never will.
func (c *call) await(ready func() bool) *Error {
	// A yield that finds nobody else to run takes under a microsecond, and sleeping costs tens. Where ranks outnumber
	// CPUs, a few yields let the others have their turns; more would be spinning, on a quota that all of them share.
	yields, yield := 512, c.endpoint.yielder.yield
	if c.endpoint.oversubscribed.Load() {
		yields, yield = 64, yieldCPU
	}
	for range yields {
		yield()
		if ready() {
			return nil
		}
	}
	return c.sleep(ready)
}

func (c *call) sleep(ready func() bool) *Error {
	s, err := c.endpoint.newWaiter(c.watched)
	if err != nil {
		return c.localFailure(fmt.Errorf("preparing to wait: %w", err))
	}
	defer s.release()

	var long longWait
	for start := time.Now(); ; {
		// The order matters. Whatever happens after prepare ends the poll, and an error counts only if trying again
		// after it, with everything that the peers sent before, still fails.
		s.prepare(c.blockedOn)
		err := c.waitError(start)
		if done := ready(); done || err != nil {
			long.end(c, done)
			if done {
				return nil
			}
			return err
		}
		if waited := time.Since(start); waited < longAfter {
			s.poll(shortPoll)
		} else {
			long.update(c, waited)
			s.poll(longPoll)
		}
	}
}

// A longWait watches the context and reports the missing ranks. Short waits skip both, since they allocate.
type longWait struct {
	stopAfterFunc func() bool
	updated       time.Duration
	missingSent   missingSent
	announcedTo   []*link
	reported      []int
}

func (w *longWait) update(c *call, waited time.Duration) {
	e := c.endpoint
	if w.stopAfterFunc == nil {
		w.stopAfterFunc = context.AfterFunc(c.ctx, func() { e.wake(nil) })
	}
	if waited-w.updated < longAfter {
		return
	}
	w.updated = waited
	if c.number > 0 {
		c.sendMissing(&w.missingSent, false)
		w.announcedTo = c.announceMembership(w.announcedTo)
	}
	if waited >= reportAfter {
		c.linkToLeader()
	}
	if waited >= reportAfter && e.config.OnWait != nil {
		if missing := c.missing(); len(missing) > 0 && !slices.Equal(missing, w.reported) {
			w.reported = missing
			e.config.OnWait(c.String(), slices.Clone(missing))
		}
	}
}

func (w *longWait) end(c *call, succeeded bool) {
	if w.stopAfterFunc == nil {
		return
	}
	w.stopAfterFunc()
	if succeeded && c.number > 0 {
		c.sendMissing(&w.missingSent, true)
	}
	if w.reported != nil {
		c.endpoint.config.OnWait("", nil)
	}
}

// A waiter is a goroutine that waits in poll(2), for its links or for another goroutine to write to its eventFD.
type waiter struct {
	endpoint *Endpoint
	eventFD  int
	counter  [8]byte // not on the stack, from which the race detector would move it to the heap
	links    []*link
	polled   []unix.PollFd // one for each link, then eventFD
}

func (e *Endpoint) newWaiter(links []*link) (*waiter, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var s *waiter
	if n := len(e.idle); n > 0 {
		s, e.idle = e.idle[n-1], e.idle[:n-1]
	} else {
		e.reserveDescriptors()
		eventFD, err := newEventDescriptor()
		if err != nil {
			return nil, err
		}
		s = &waiter{endpoint: e, eventFD: eventFD}
	}
	s.links = append(s.links[:0], links...)
	for _, l := range links {
		l.waiters.Add(1)
	}
	e.waiting = append(e.waiting, s)
	return s, nil
}

func (s *waiter) release() {
	for _, l := range s.links {
		l.waiters.Add(-1)
	}
	e := s.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	i := slices.Index(e.waiting, s)
	e.waiting = slices.Delete(e.waiting, i, i+1)
	if e.closed.Load() {
		s.close()
	} else {
		e.idle = append(e.idle, s)
	}
}

func (s *waiter) close() { closeDescriptor(s.eventFD) }

var wakeUp = binary.NativeEndian.AppendUint64(nil, 1)

// wake makes the waiters look again.
func (e *Endpoint) wake(except *waiter) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range e.waiting {
		if s != except {
			_, _ = unix.Write(s.eventFD, wakeUp) // fails only if the counter is full, which wakes it too
		}
	}
}

// prepare also empties the links, which brings in the control messages and frees any peer that is stuck writing to us.
func (s *waiter) prepare(blockedOn *link) {
	s.polled = s.polled[:0]
	for _, l := range s.links {
		fd, events := -1, int16(0)
		l.reading.Lock()
		if l.conn != nil && l.ended == nil {
			fd, events = l.conn.Watch(l == blockedOn)
			l.readUntil(nil, 0, s)
		}
		l.reading.Unlock()
		s.polled = append(s.polled, unix.PollFd{Fd: int32(fd), Events: events})
	}
	s.polled = append(s.polled, unix.PollFd{Fd: int32(s.eventFD), Events: unix.POLLIN})
}

func (s *waiter) poll(limit time.Duration) {
	if n, _ := unix.Poll(s.polled, int(limit.Milliseconds())); n <= 0 {
		return
	}
	for i, l := range s.links {
		if s.polled[i].Revents != 0 {
			l.reading.Lock()
			if l.conn != nil {
				l.conn.Woken()
			}
			l.reading.Unlock()
			if l.waiters.Load() > 1 { // the others may have missed what Woken has just used up
				s.endpoint.wake(s)
			}
		}
	}
	if s.polled[len(s.links)].Revents != 0 {
		_, _ = unix.Read(s.eventFD, s.counter[:])
	}
}
