package c10d

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// flushSize is how much of a long reply is gathered before it is sent.
const flushSize = 64 << 10

// errIdle is what Read returns between two requests, where it would otherwise wait.
var errIdle = errors.New("no request has arrived")

// A conn is a client's socket. It gathers replies until it runs out of requests. Where it would block, it yields to
// the server's loop, which resumes it when the socket is ready.
type conn struct {
	fd     int
	socket io.ReadWriter // never blocks
	peer   netip.AddrPort
	poller *poller
	yield  func(struct{}) bool
	out    []byte

	readable   bool
	writing    bool // the poller watches for room to write
	midRequest bool
	idleChecks int // that have passed since the socket was last ready
}

// A descriptor is a socket that never blocks. Its calls are raw, or the runtime would take a slow one for a blocked
// thread and move the loop to another. They are the socket's own, which skip the checks of the file layer.
type descriptor uintptr

func (d descriptor) Read(p []byte) (int, error)  { return d.call(syscall.SYS_RECVFROM, p) }
func (d descriptor) Write(p []byte) (int, error) { return d.call(syscall.SYS_SENDTO, p) }

func (d descriptor) call(trap uintptr, p []byte) (int, error) {
	n, _, errno := syscall.RawSyscall6(trap, uintptr(d), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// detach takes a socket away from Go's poller, and closes it.
func detach(socket net.Conn) (c conn, err error) {
	defer socket.Close()
	peer := socket.RemoteAddr().(*net.TCPAddr).AddrPort()
	c = conn{peer: netip.AddrPortFrom(peer.Addr().Unmap(), peer.Port())}
	raw, err := socket.(syscall.Conn).SyscallConn()
	if err != nil {
		return c, err
	}
	controlErr := raw.Control(func(fd uintptr) { c.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	c.socket = descriptor(c.fd)
	return c, errors.Join(controlErr, err)
}

func (c *conn) close() {
	c.poller.remove(c.fd)
	_ = unix.Close(c.fd)
}

func (c *conn) watch(writing bool) {
	if c.writing != writing {
		c.writing, c.idleChecks = writing, 0
		c.poller.watch(c.fd, writing)
	}
}

func (c *conn) await(writing bool) error {
	c.watch(writing)
	if !c.yield(struct{}{}) {
		return net.ErrClosed
	}
	return nil
}

// Read first sends the replies so far, since the client may be waiting for them. It reads once for each turn, so
// that no client can keep the loop to itself.
func (c *conn) Read(p []byte) (int, error) {
	for {
		if err := c.flush(); err != nil {
			return 0, err
		}
		if c.readable {
			c.readable = false
			switch n, err := c.socket.Read(p); {
			case n > 0:
				return n, nil
			case err == nil:
				return 0, io.EOF
			case err != unix.EAGAIN && err != unix.EINTR:
				return 0, err
			}
		}
		if !c.midRequest {
			c.watch(false)
			return 0, errIdle
		}
		if err := c.await(false); err != nil {
			return 0, err
		}
	}
}

func (c *conn) flush() error {
	err := c.send(c.out)
	c.out = c.out[:0]
	if cap(c.out) > bufferSize {
		c.out = nil
	}
	return err
}

func (c *conn) send(p []byte) error {
	for len(p) > 0 {
		n, err := c.socket.Write(p)
		p = p[n:]
		if len(p) > 0 && (err == nil || err == unix.EAGAIN || err == unix.EINTR) {
			err = c.await(true)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// sendByte sends a byte for a client that has yielded with nothing to send. It never yields itself.
func (c *conn) sendByte(b byte) {
	if n, _ := c.socket.Write([]byte{b}); n != 1 {
		c.out = append(c.out, b)
		c.watch(true)
	}
}

// isHangUp reports whether err only means that one side has closed the connection.
func isHangUp(err error) bool {
	for _, end := range []error{io.EOF, io.ErrUnexpectedEOF, net.ErrClosed, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, end) {
			return true
		}
	}
	return false
}
