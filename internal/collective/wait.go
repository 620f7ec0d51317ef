package collective

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	systemCallCost = 64                    // as a number of looks at shared memory
	shortNap       = 10 * time.Millisecond // also how late a short wait may notice its context
	longAfter      = 50 * time.Millisecond
	longNap        = 100 * time.Millisecond
	reportAfter    = time.Second
)

// spins is how often to look for a frame before giving up the CPU: a few microseconds' worth.
func (e *Endpoint) spins() int {
	if e.crowded.Load() {
		return 0
	}
	return 1024
}

// await returns once ready does, or with the reason why it never will.
func (c *call) await(ready func() bool) *Error {
	// A yield that finds nobody else to run takes under a microsecond, and sleeping costs tens. Where ranks outnumber
	// CPUs, a few yields let the others have their turns; more would be spinning, on a quota that all of them share.
	yields, yield := 512, c.endpoint.rivals.yield
	if c.endpoint.crowded.Load() {
		yields, yield = 64, yieldCPU
	}
	for range yields {
		if yield(); ready() {
			return nil
		}
	}
	return c.sleep(ready)
}

func (c *call) sleep(ready func() bool) *Error {
	s, err := c.endpoint.newSleeper(c.watched)
	if err != nil {
		return c.localFailure(fmt.Errorf("preparing to wait: %w", err))
	}
	defer s.retire()

	var long longWait
	for start := time.Now(); ; {
		// The order matters. Whatever happens after prepare ends the poll, and a verdict counts only if trying again
		// after it, with everything that the peers sent before, still fails.
		s.prepare(c.blockedOn)
		verdict := c.hopeless(start)
		if done := ready(); done || verdict != nil {
			if long.end(c, done); done {
				return nil
			}
			return verdict
		}
		if waited := time.Since(start); waited < longAfter {
			s.poll(shortNap)
		} else {
			long.update(c, waited)
			s.poll(longNap)
		}
	}
}

// A longWait does what a short one can do without, since all of it allocates.
type longWait struct {
	unhook   func() bool
	updated  time.Duration
	told     told
	answered []*link
	reported []int
}

func (w *longWait) update(c *call, waited time.Duration) {
	e := c.endpoint
	if w.unhook == nil {
		w.unhook = context.AfterFunc(c.ctx, func() { e.wake(nil) })
	}
	if waited-w.updated < longAfter {
		return
	}
	if w.updated = waited; c.number > 0 {
		c.tell(&w.told, false)
		w.answered = c.answerNamesakes(w.answered)
	}
	if waited >= reportAfter && e.config.OnWait != nil {
		if missing := c.missing(); len(missing) > 0 && !slices.Equal(missing, w.reported) {
			w.reported = missing
			e.config.OnWait(c.String(), slices.Clone(missing))
		}
	}
}

func (w *longWait) end(c *call, succeeded bool) {
	if w.unhook == nil {
		return
	}
	w.unhook()
	if succeeded && c.number > 0 {
		c.tell(&w.told, true)
	}
	if w.reported != nil {
		c.endpoint.config.OnWait("", nil)
	}
}

// A sleeper is a goroutine that waits in poll(2), for its links or for another goroutine to ring its bell.
type sleeper struct {
	endpoint *Endpoint
	bell     int
	rings    [8]byte // not on the stack, from which the race detector would move it to the heap
	links    []*link
	polled   []unix.PollFd // one for each link, then the bell
}

func (e *Endpoint) newSleeper(links []*link) (*sleeper, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	var s *sleeper
	if n := len(e.idle); n > 0 {
		s, e.idle = e.idle[n-1], e.idle[:n-1]
	} else {
		e.reserveDescriptors()
		bell, err := newEventDescriptor()
		if err != nil {
			return nil, err
		}
		s = &sleeper{endpoint: e, bell: bell}
	}
	s.links = append(s.links[:0], links...)
	for _, l := range links {
		l.sleepers.Add(1)
	}
	e.sleeping = append(e.sleeping, s)
	return s, nil
}

func (s *sleeper) retire() {
	for _, l := range s.links {
		l.sleepers.Add(-1)
	}
	e := s.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	i := slices.Index(e.sleeping, s)
	e.sleeping = slices.Delete(e.sleeping, i, i+1)
	if e.closed.Load() {
		s.close()
	} else {
		e.idle = append(e.idle, s)
	}
}

func (s *sleeper) close() { closeDescriptor(s.bell) }

var oneRing = binary.NativeEndian.AppendUint64(nil, 1)

// wake makes the sleepers look again.
func (e *Endpoint) wake(except *sleeper) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, s := range e.sleeping {
		if s != except {
			_, _ = unix.Write(s.bell, oneRing) // fails only if it has been rung already, 2^64 times
		}
	}
}

// prepare also empties the links, which brings in the notices and frees any peer that is stuck writing to us.
func (s *sleeper) prepare(blockedOn *link) {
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
	s.polled = append(s.polled, unix.PollFd{Fd: int32(s.bell), Events: unix.POLLIN})
}

func (s *sleeper) poll(limit time.Duration) {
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
			if l.sleepers.Load() > 1 { // the others may have missed what Woken has just used up
				s.endpoint.wake(s)
			}
		}
	}
	if s.polled[len(s.links)].Revents != 0 {
		_, _ = unix.Read(s.bell, s.rings[:])
	}
}
