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

// An address is what a rank publishes about itself.
type address struct {
	Port   int
	Socket string   // abstract; empty if the rank shares no memory
	Kernel string   // ranks under one kernel compete for its CPUs
	CPUs   *big.Int // a bit for each that it may run on
	// Ranks in one Namespace try Socket first, and use TCP if they cannot reach it.
	Namespace string
}

// connectState settles which connection a link gets when both sides dial at once: that of the lower rank.
type connectState uint8

const (
	unconnected connectState = iota
	dialing
	handshaking // dialing, and far enough that the peer may already be using the connection
	connected
)

func (e *Endpoint) addressKey(rank int) string {
	return fmt.Sprintf("collective/%d/%d", e.config.Generation, rank)
}

func (e *Endpoint) listen(ctx context.Context) error {
	kernel, namespace, err := identifyKernel()
	if err != nil {
		return err
	}
	cpus := cmp.Or(e.config.cpus, allowedCPUs())
	e.address = address{Kernel: kernel, Namespace: namespace + e.config.namespace, CPUs: cpus}
	e.checkOversubscription()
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
	e.address.Port = listener.Addr().(*net.TCPAddr).Port
	e.serve(listener)

	if !e.config.ForceTCP {
		e.address.Socket = "@muster-" + rand.Text()
		if listener, err = net.Listen("unix", e.address.Socket); err != nil {
			return err
		}
		e.serve(listener)
	}
	e.spare, _ = os.Open(os.DevNull)    // links work without it
	value, _ := json.Marshal(e.address) // plain data
	return e.config.Store.Set(ctx, e.addressKey(e.config.Rank), value)
}

func (e *Endpoint) serve(listener net.Listener) {
	e.spawn(func() {
		<-e.ctx.Done()
		_ = listener.Close()
	})
	e.spawn(func() {
		for limiter := acl.NewLimiter(acl.MaxHandshakes, acl.HandshakeGrace); ; {
			socket, err := listener.Accept()
			e.reserveDescriptors()
			if err == nil {
				limiter.Admit(socket)
				e.workers.Go(func() { e.answer(socket, limiter) })
			} else if !e.pause(50 * time.Millisecond) { // out of descriptors, perhaps
				return
			}
		}
	})
}

// closeWithEndpoint closes a socket when the endpoint closes, or when drop is called.
func (e *Endpoint) closeWithEndpoint(socket net.Conn) (drop func()) {
	stop := context.AfterFunc(e.ctx, func() { _ = socket.Close() })
	return func() {
		stop()
		_ = socket.Close()
	}
}

func (e *Endpoint) answer(socket net.Conn, limiter *acl.Limiter) {
	defer e.closeWithEndpoint(socket)()
	_ = socket.SetDeadline(time.Now().Add(time.Minute))
	s, err := e.handshake(socket, -1)
	if !limiter.Release(socket) || err != nil {
		return // if the dialer is a rank, it reports the failure
	}
	l := e.links[s.peer]
	if !l.claimForPeer() {
		_, _ = socket.Write([]byte{refused})
		return
	}
	if err := s.accept(l); err != nil {
		l.connectFailed("accepting its connection", err)
	}
}

// claimForPeer reports whether the connection that the peer dialed is the one to keep.
func (l *link) claimForPeer() bool {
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

func (l *link) fetchAddress() {
	e, c := l.endpoint, new(address)
	e.lookUps <- struct{}{} // Close frees the slots, by ending the reads that hold them
	value, err := e.config.Store.Get(e.ctx, e.addressKey(l.rank))
	<-e.lookUps
	if err == nil {
		err = json.Unmarshal(value, c)
	}
	if err != nil {
		l.connectFailed("looking up its address", err)
		return
	}
	c.CPUs = cmp.Or(c.CPUs, new(big.Int))
	l.address.Store(c)
	if c.Kernel == e.address.Kernel {
		e.checkOversubscription()
	}
	e.wake(nil)
}

// connect starts making the connection, if that has not been done.
func (l *link) connect() { l.dialOnce.Do(func() { l.endpoint.spawn(l.keepDialing) }) }

func (l *link) keepDialing() {
	l.fetchAddress()
	for l.address.Load() != nil && l.enter(dialing) {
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
	e, c := l.endpoint, l.address.Load()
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
	if c.Namespace == e.address.Namespace && c.Socket != "" && e.address.Socket != "" {
		socket, _ = dialer.DialContext(e.ctx, "unix", c.Socket)
	}
	if socket == nil {
		target := net.JoinHostPort(e.config.Hosts[l.rank], strconv.Itoa(c.Port))
		if socket, err = dialer.DialContext(e.ctx, "tcp", target); err != nil {
			return err
		}
	}
	drop = e.closeWithEndpoint(socket)
	if !l.enter(handshaking) {
		return nil
	}
	s, err := e.handshake(socket, l.rank)
	if err != nil {
		return err
	}
	return s.awaitAccept(l)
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

// sharedChunk is the largest payload of the link if it is shared memory. One host may have two IP addresses.
// Layouts then count it as two, and send frames of the size for TCP between them.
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
	l.flushControl(0)
	l.endpoint.wake(nil)
	l.endpoint.wakeControlSender()
}
