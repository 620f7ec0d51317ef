// Package c10d serves the protocol of PyTorch's TCPStore, for torch 2.1 and later, and enough of it for 1.13 and 2.0
// to start a process group: their delete_key and watch_key share numbers with other requests of 2.1.
//
// It differs from torch's own server in three ways. A compare_set that stores nothing wakes nobody. A barrier is
// released only by arrivals, not by other writes to its key. And the limits of package store apply to the result of
// an append, and to the total.
package c10d

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/store/acl"
)

// stallLimit is how long a client may pause in the middle of a request, or of taking a reply.
const stallLimit = time.Minute

// stallChecks is how often, within that limit, the server looks for such clients.
const stallChecks = 4

// Options configure a Server.
type Options struct {
	// Rounds is zero for one key space that lasts as long as the server. Otherwise it is the size of a world whose
	// ranks may create and destroy process groups many times over, and must not find the keys of the last one.
	//
	// A client that starts by counting itself in, as init_process_group does, is a member of the current round. If
	// that round is full or has lost a member, it opens a new one, with no keys. Any other client stays in the round
	// that is current at its first request.
	Rounds int

	// Report, if set, hears why a client was dropped or the listener failed, which the protocol has no way to tell
	// the client. It must not block, or call the server.
	Report func(error)
}

// A Server serves TCPStore clients. They take turns in one loop, which costs much less CPU time than a goroutine for
// each.
type Server struct {
	listener   net.Listener
	report     func(error)
	stallLimit time.Duration
	requests   atomic.Uint64
	running    sync.WaitGroup

	mu       sync.Mutex // held while a client runs
	rounds   rounds
	refusing bool
	budget   budget
	poller   *poller // made for the first client
	spare    *worker
	clients  map[int]*client // by descriptor; nil once closed
}

// A Wait describes a client that is blocked.
type Wait struct {
	Peer  netip.AddrPort
	Keys  []string // those still missing, or a barrier's key
	Since time.Time
}

// Serve starts a server that owns the TCP listener l.
// An error from Accept is final, so l should ride out those that pass.
func Serve(l net.Listener, opts Options) *Server { return serve(l, opts, stallLimit) }

func serve(l net.Listener, opts Options, stallLimit time.Duration) *Server {
	s := &Server{
		listener:   l,
		report:     opts.Report,
		stallLimit: stallLimit,
		rounds:     rounds{size: opts.Rounds, current: newRound()},
		budget:     budget{limit: maxHeld},
		clients:    map[int]*client{},
	}
	if s.report == nil {
		s.report = func(error) {}
	}
	s.running.Go(s.accept)
	return s
}

// Close closes the listener and every connection, and waits for the server's goroutines.
func (s *Server) Close() {
	s.mu.Lock()
	for _, c := range s.clients {
		s.drop(c)
	}
	if s.clients != nil && s.poller != nil {
		s.poller.interrupt()
	}
	s.clients = nil
	s.keepSpare(nil)
	s.mu.Unlock()
	_ = s.listener.Close()
	s.running.Wait()
}

// Interrupt drops every client. Until Reset, so is each that asks for more than a connection: one that cannot connect
// would try again until its timeout, while this one fails at once.
func (s *Server) Interrupt() { s.dropAll(true) }

// Reset empties the store, and serves new clients.
func (s *Server) Reset() { s.dropAll(false) }

func (s *Server) dropAll(refuse bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.clients {
		s.drop(c)
	}
	s.refusing, s.rounds.current = refuse, newRound()
}

// Requests counts the requests received so far.
func (s *Server) Requests() uint64 { return s.requests.Load() }

// Waits lists the clients that are blocked, longest first.
func (s *Server) Waits() []Wait {
	s.mu.Lock()
	defer s.mu.Unlock()
	var waits []Wait
	for _, c := range s.clients {
		if w := c.blocked; w != nil {
			if keys := w.store.Missing(w.keys); len(keys) > 0 {
				waits = append(waits, Wait{Peer: c.conn.peer, Keys: keys, Since: w.since})
			}
		}
	}
	slices.SortFunc(waits, func(a, b Wait) int { return a.Since.Compare(b.Since) })
	return waits
}

func (s *Server) accept() {
	defer s.listener.Close() // so that clients are refused, and not left waiting, if Accept fails
	for {
		socket, err := s.listener.Accept()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				s.report(fmt.Errorf("torch's store stopped accepting clients: %w", err))
			}
			return
		}
		if err := s.add(socket); err != nil {
			s.report(fmt.Errorf("torch's store cannot take the client at %v: %w", socket.RemoteAddr(), err))
		}
	}
}

func (s *Server) add(socket net.Conn) error {
	conn, err := detach(socket)
	if err != nil {
		return err
	}
	if err := acl.CheckNumber(conn.fd); err != nil {
		return errors.Join(err, syscall.Close(conn.fd))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients == nil {
		return syscall.Close(conn.fd)
	}
	if s.poller == nil {
		if s.poller, err = newPoller(); err == nil {
			s.running.Go(s.loop)
		}
	}
	if err == nil {
		conn.poller, err = s.poller, s.poller.add(conn.fd)
	}
	if err != nil {
		return errors.Join(err, syscall.Close(conn.fd))
	}
	s.clients[conn.fd] = newClient(s, conn)
	return nil
}

func (s *Server) loop() {
	defer s.poller.close()
	var ready []int
	var err error
	for {
		for nextCheck := time.Now().Add(s.stallLimit / stallChecks); time.Now().Before(nextCheck); s.resume(ready) {
			if ready, err = s.poller.wait(ready[:0], time.Until(nextCheck)); err != nil {
				return
			}
		}
		s.dropStalled()
	}
}

func (s *Server) resume(ready []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, fd := range ready {
		if c := s.clients[fd]; c != nil {
			s.takeTurn(c)
		}
	}
}

// dropStalled counts checks rather than reading the clock, so time that we spend suspended is not held against anyone.
func (s *Server) dropStalled() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.clients {
		c.conn.idleChecks++
		if c.conn.idleChecks > stallChecks && (c.conn.writing || c.conn.midRequest) {
			what := "request"
			if c.conn.writing {
				what = "reply"
			}
			s.reportDrop(c, fmt.Errorf("it stalled for %v in the middle of a %s", s.stallLimit, what))
			s.drop(c)
		}
	}
}

func (s *Server) reportDrop(c *client, err error) {
	s.report(fmt.Errorf("torch's store dropped the client at %v: %w", c.conn.peer, err))
}

func (s *Server) drop(c *client) {
	if c.worker != nil {
		c.worker.stop()
	}
	c.close()
	delete(s.clients, c.conn.fd)
}
