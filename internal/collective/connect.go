package collective

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"net"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/collective/tcp"
	"github.com/muster/muster/internal/store/acl"
)

// A card is what a rank publishes about itself.
type card struct {
	Port   int
	Socket string   // abstract; empty if the rank shares no memory
	Kernel string   // ranks under one kernel compete for its CPUs
	CPUs   *big.Int // a bit for each that it may run on
	// Machine only suggests which ranks can share memory. The proof is reaching Socket.
	Machine string
}

// connectState settles which connection a link gets when both sides dial at once: that of the lower rank.
type connectState uint8

const (
	unconnected connectState = iota
	dialing
	greeting // dialing, and far enough that the peer may already be using the connection
	connected
)

func (e *Endpoint) cardKey(rank int) string {
	return fmt.Sprintf("collective/%d/%d", e.config.Generation, rank)
}

func (e *Endpoint) listen(ctx context.Context) error {
	kernel, machine, err := identifyMachine()
	if err != nil {
		return err
	}
	e.card = card{Kernel: kernel, Machine: machine + e.config.machine, CPUs: cmp.Or(e.config.cpus, allowedCPUs())}
	e.judgeCrowding()
	e.reserveDescriptors()

	host, listen := e.config.Hosts[e.config.Rank], e.config.Listen
	if slices.ContainsFunc(e.config.Hosts, func(h string) bool { return !net.ParseIP(h).IsLoopback() }) {
		host = ""
	}
	if listen == nil {
		listen = func(host string) (net.Listener, error) { return net.Listen("tcp", net.JoinHostPort(host, "0")) }
	}
	listener, err := listen(host)
	if err != nil {
		return err
	}
	e.card.Port = listener.Addr().(*net.TCPAddr).Port
	e.serve(listener)

	if !e.config.ForceTCP {
		e.card.Socket = "@muster-" + rand.Text()
		if listener, err = net.Listen("unix", e.card.Socket); err != nil {
			return err
		}
		e.serve(listener)
	}
	e.spare, _ = os.Open(os.DevNull) // only a precaution
	value, _ := json.Marshal(e.card) // plain data
	return e.config.Store.Set(ctx, e.cardKey(e.config.Rank), value)
}

func (e *Endpoint) serve(listener net.Listener) {
	e.spawn(func() {
		<-e.ctx.Done()
		_ = listener.Close()
	})
	e.spawn(func() {
		for lobby := acl.NewLimiter(acl.MaxHandshakes, acl.HandshakeGrace); ; {
			socket, err := listener.Accept()
			e.reserveDescriptors()
			if err == nil {
				lobby.Admit(socket)
				e.workers.Go(func() { e.answer(socket, lobby) })
			} else if !e.pause(50 * time.Millisecond) { // out of descriptors, perhaps
				return
			}
		}
	})
}

// hold ties a socket to the endpoint's life, until the returned function closes it.
func (e *Endpoint) hold(socket net.Conn) (drop func()) {
	stop := context.AfterFunc(e.ctx, func() { _ = socket.Close() })
	return func() {
		stop()
		_ = socket.Close()
	}
}

func (e *Endpoint) answer(socket net.Conn, lobby *acl.Limiter) {
	defer e.hold(socket)()
	_ = socket.SetDeadline(time.Now().Add(time.Minute))
	s, err := e.greet(socket, -1)
	if !lobby.Release(socket) || err != nil {
		return // a stranger, or else the dialer reports it
	}
	l := e.links[s.peer]
	if !l.accepts() {
		_, _ = socket.Write([]byte{refused})
		return
	}
	if err := s.accept(l); err != nil {
		l.connectFailed("accepting its connection", err)
	}
}

func (l *link) accepts() bool {
	l.reading.Lock()
	defer l.reading.Unlock()
	if l.state == connected || l.state != unconnected && l.endpoint.config.Rank < l.rank {
		return false
	}
	l.state = connected
	return true
}

// enter moves to a state of dialing, unless the peer's connection has been accepted meanwhile.
func (l *link) enter(state connectState) bool {
	l.reading.Lock()
	defer l.reading.Unlock()
	if l.state == connected {
		return false
	}
	l.state = state
	return true
}

// maxLookUps of addresses are under way at once, since the store limits a client's waits.
const maxLookUps = 1024

func (l *link) fetchCard() {
	e, c := l.endpoint, new(card)
	e.lookUps <- struct{}{} // those under way end with the endpoint
	value, err := e.config.Store.Get(e.ctx, e.cardKey(l.rank))
	<-e.lookUps
	if err == nil {
		err = json.Unmarshal(value, c)
	}
	if err != nil {
		l.connectFailed("looking up its address", err)
		return
	}
	c.CPUs = cmp.Or(c.CPUs, new(big.Int))
	l.card.Store(c)
	if c.Kernel == e.card.Kernel {
		e.judgeCrowding()
	}
	e.wake(nil)
}

// connect starts making the connection, if that has not been done.
func (l *link) connect() { l.dialOnce.Do(func() { l.endpoint.spawn(l.keepDialing) }) }

func (l *link) keepDialing() {
	l.fetchCard()
	for l.card.Load() != nil && l.enter(dialing) {
		if !errors.Is(l.dial(), errRefused) || !l.enter(dialing) {
			return
		}
		// The peer's own connection should arrive. If the peer dies first, the next attempt shows it.
		if !l.endpoint.pause(50 * time.Millisecond) {
			return
		}
	}
}

func (l *link) dial() (err error) {
	e, c := l.endpoint, l.card.Load()
	var dialer net.Dialer
	var socket net.Conn
	drop := func() {}
	defer func() {
		// The failure is recorded before the peer can see the socket close, and blame this rank.
		if err != nil && !errors.Is(err, errRefused) && l.enter(unconnected) {
			l.connectFailed("connecting to it", err)
		}
		drop()
	}()
	e.reserveDescriptors()
	if c.Machine == e.card.Machine && c.Socket != "" && e.card.Socket != "" {
		socket, _ = dialer.DialContext(e.ctx, "unix", c.Socket)
	}
	if socket == nil {
		address := net.JoinHostPort(e.config.Hosts[l.rank], strconv.Itoa(c.Port))
		if socket, err = dialer.DialContext(e.ctx, "tcp", address); err != nil {
			return err
		}
	}
	drop = e.hold(socket)
	if !l.enter(greeting) {
		return nil
	}
	s, err := e.greet(socket, l.rank)
	if err != nil {
		return err
	}
	return s.awaitAnswer(l)
}

// connectFailed records why there is no connection, as the failure of this rank or as the loss of the peer.
func (l *link) connectFailed(step string, err error) {
	if isLocal(err) {
		l.reading.Lock()
		l.localErr = fmt.Errorf("making a link to rank %d: %w", l.rank, err)
		l.reading.Unlock()
	} else {
		l.lost.CompareAndSwap(nil, &loss{cause: fmt.Errorf("%s: %w", step, err), at: time.Now()})
	}
	l.endpoint.wake(nil)
}

// localFailure returns why this rank could not make the connection, unless the peer has made it since.
func (l *link) localFailure() error {
	l.reading.Lock()
	defer l.reading.Unlock()
	if l.conn != nil {
		return nil
	}
	return l.localErr
}

// sharedChunk is the largest payload of the link if it is shared memory. Teams take ranks with different hosts to be on
// different machines, though one machine may have several addresses.
func (l *link) sharedChunk() int {
	e := l.endpoint
	if e.config.Hosts[l.rank] != e.config.Hosts[e.config.Rank] {
		return tcp.MaxPayload
	}
	return e.localChunk
}

func (l *link) install(conn frame.Conn, maxPayload int, shared bool) {
	l.writing.Lock()
	l.reading.Lock()
	l.conn, l.maxPayload, l.shared, l.state = conn, maxPayload, shared, connected
	l.reading.Unlock()
	l.writing.Unlock()
	l.deliver(0)
	l.endpoint.wake(nil)
	l.endpoint.callCourier()
}
