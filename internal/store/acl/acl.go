// Package acl guards listeners against clients that cannot authenticate, or have yet to.
package acl

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
)

// Listener wraps a TCP listener. It admits a peer in this network namespace only if the peer's socket belongs to our
// user, and any other peer only if allowed says so. allowed gets addresses without IPv4 mapping or zone; nil allows none.
//
// Other connections are closed unread. That includes a local peer that has closed before it is accepted, because the
// kernel no longer knows whose it was. So are those that fail CheckDescriptors, which is reported to refused. Accept
// waits out a shortage of descriptors or memory.
func Listener(l net.Listener, allowed func(netip.Addr) bool, refused func(error)) net.Listener {
	return &listener{Listener: l, allowed: allowed, refused: refused, uid: uint32(os.Geteuid()), closed: make(chan struct{})}
}

type listener struct {
	net.Listener
	allowed   func(netip.Addr) bool
	refused   func(error)
	uid       uint32
	sockets   socketTable
	closed    chan struct{}
	closeOnce sync.Once
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		conn, err := retry(l.closed, l.Listener.Accept)
		if err != nil {
			return nil, err
		}
		admitted, err := retry(l.closed, func() (bool, error) { return l.admits(conn) })
		if admitted {
			full := CheckDescriptors(conn)
			if full == nil {
				return conn, nil
			}
			l.refused(full)
		}
		_ = conn.Close()
		if err != nil {
			return nil, fmt.Errorf("cannot tell which user is connecting from %v: %w", conn.RemoteAddr(), err)
		}
	}
}

func (l *listener) Close() error {
	l.closeOnce.Do(func() { close(l.closed) })
	l.sockets.close()
	return l.Listener.Close()
}

func (l *listener) admits(conn net.Conn) (bool, error) {
	ours, theirs := endpoint(conn.LocalAddr()), endpoint(conn.RemoteAddr())
	peer := theirs.Addr()
	if !peer.IsValid() {
		return false, nil
	}
	if !peer.IsLoopback() && peer != ours.Addr() {
		local, err := isLocal(conn.RemoteAddr().(*net.TCPAddr))
		if err != nil {
			return false, err
		}
		if !local {
			return l.allowed != nil && l.allowed(peer), nil
		}
	}
	s, err := l.sockets.find(theirs, ours)
	return err == nil && s.open && s.uid == l.uid, err
}

// A socket is what the kernel knows about one end of a connection.
type socket struct {
	open bool // a process holds it; if not, the kernel may report it as root's
	uid  uint32
}

func endpoint(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	both := tcp.AddrPort()
	return netip.AddrPortFrom(both.Addr().Unmap().WithZone(""), both.Port())
}

// isLocal reports whether the peer's address belongs to this network namespace.
func isLocal(peer *net.TCPAddr) (bool, error) {
	// Binding is the cheap test, and works without netlink.
	probe, err := net.ListenUDP("udp", &net.UDPAddr{IP: peer.IP, Zone: peer.Zone})
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		return false, nil
	}
	if err == nil {
		_ = probe.Close()
	}
	// Under the ip_nonlocal_bind setting, though, every address can be bound.
	addrs, err := net.InterfaceAddrs()
	if isTransient(err) {
		return false, err
	}
	return err != nil || slices.ContainsFunc(addrs, func(addr net.Addr) bool {
		prefix, ok := addr.(*net.IPNet)
		return ok && prefix.IP.Equal(peer.IP)
	}), nil
}

// retry repeats a step, ever more slowly, for as long as it fails for a reason that may pass.
func retry[T any](closed <-chan struct{}, step func() (T, error)) (T, error) {
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second/4) {
		result, err := step()
		if !isTransient(err) {
			return result, err
		}
		select {
		case <-closed:
			return result, net.ErrClosed
		case <-time.After(pause):
		}
	}
}

func isTransient(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM:
		return true
	case syscall.ECONNABORTED, syscall.EPROTO, syscall.ENETDOWN, syscall.ENETUNREACH, syscall.EHOSTDOWN,
		syscall.EHOSTUNREACH: // accept passes on the errors of the connection that it was about to return
		return true
	}
	return false
}
