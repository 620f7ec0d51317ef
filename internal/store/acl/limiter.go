package acl

import (
	"container/list"
	"io"
	"sync"
	"time"
)

// The seats and the patience of a lobby for handshakes.
const (
	MaxHandshakes  = 1024
	HandshakeGrace = 5 * time.Second
)

// A Limiter bounds the connections that have yet to prove themselves. When it is full, the oldest gives way to a
// newcomer, so those that stall can neither use up the descriptors nor keep others out.
type Limiter struct {
	seats    int
	patience time.Duration
	vacancy  chan struct{}

	mu     sync.Mutex
	queue  list.List // of guest, oldest first
	guests map[io.Closer]*list.Element
}

type guest struct {
	conn io.Closer
	came time.Time
}

// NewLimiter returns a lobby with this many seats, or with a quarter of the process's descriptors if that is fewer. A
// connection keeps its seat for at least patience: in a crowd, each would otherwise be dropped before it was through.
func NewLimiter(seats int, patience time.Duration) *Limiter {
	return &Limiter{
		seats: min(seats, descriptors()/4), patience: patience,
		vacancy: make(chan struct{}, 1), guests: map[io.Closer]*list.Element{},
	}
}

// Admit waits until conn has a seat, which it may have to close another connection for. It is for one goroutine.
func (l *Limiter) Admit(conn io.Closer) {
	for {
		oldest, seated := l.seat(conn)
		if seated {
			return
		}
		select {
		case <-l.vacancy:
		case <-time.After(time.Until(oldest.came.Add(l.patience))):
			if l.Release(oldest.conn) {
				oldest.conn.Close()
			}
		}
	}
}

func (l *Limiter) seat(conn io.Closer) (oldest guest, seated bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.guests) == l.seats {
		return l.queue.Front().Value.(guest), false
	}
	l.guests[conn] = l.queue.PushBack(guest{conn, time.Now()})
	return guest{}, true
}

// Release frees conn's seat. It reports false if conn has had to give way.
func (l *Limiter) Release(conn io.Closer) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	place, seated := l.guests[conn]
	if seated {
		l.queue.Remove(place)
		delete(l.guests, conn)
		select {
		case l.vacancy <- struct{}{}:
		default:
		}
	}
	return seated
}
