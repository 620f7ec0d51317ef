package acl

import (
	"container/list"
	"io"
	"sync"
	"time"
)

// The slots and the grace of a Limiter for handshakes.
const (
	MaxHandshakes  = 1024
	HandshakeGrace = 5 * time.Second
)

// A Limiter bounds the connections that have yet to authenticate. When it is full, the oldest is closed to admit a
// new one, so those that stall can neither use up the descriptors nor keep others out.
type Limiter struct {
	slots int
	grace time.Duration
	freed chan struct{}

	mu      sync.Mutex
	queue   list.List // of entry, oldest first
	entries map[io.Closer]*list.Element
}

type entry struct {
	conn  io.Closer
	since time.Time
}

// NewLimiter returns a limiter with this many slots, or with a quarter of the process's descriptors if that is fewer. A
// connection keeps its slot for at least grace: under load, each would otherwise be dropped before it had finished.
func NewLimiter(slots int, grace time.Duration) *Limiter {
	return &Limiter{
		slots: min(slots, descriptors()/4), grace: grace,
		freed: make(chan struct{}, 1), entries: map[io.Closer]*list.Element{},
	}
}

// Admit waits until conn has a slot, which it may have to close another connection for. It is for one goroutine.
func (l *Limiter) Admit(conn io.Closer) {
	for {
		oldest, admitted := l.tryAdmit(conn)
		if admitted {
			return
		}
		select {
		case <-l.freed:
		case <-time.After(time.Until(oldest.since.Add(l.grace))):
			if l.Release(oldest.conn) {
				oldest.conn.Close()
			}
		}
	}
}

func (l *Limiter) tryAdmit(conn io.Closer) (oldest entry, admitted bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.entries) == l.slots {
		return l.queue.Front().Value.(entry), false
	}
	l.entries[conn] = l.queue.PushBack(entry{conn, time.Now()})
	return entry{}, true
}

// Release frees conn's slot. It reports false if conn was closed to make room.
func (l *Limiter) Release(conn io.Closer) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	element, admitted := l.entries[conn]
	if admitted {
		l.queue.Remove(element)
		delete(l.entries, conn)
		select {
		case l.freed <- struct{}{}:
		default:
		}
	}
	return admitted
}
