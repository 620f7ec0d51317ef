package acl

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func check[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// onOwnThread runs f on a thread that ends with it, so f may change the thread's user or namespace.
func onOwnThread(f func()) {
	done := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		defer close(done)
		f()
	}()
	<-done
}

// dial connects from a socket of the given family; Go's dialer would never use an IPv4-mapped address, as torch does.
func dial(t *testing.T, l net.Listener, host string) net.Conn {
	addr, port := netip.MustParseAddr(host), l.Addr().(*net.TCPAddr).Port
	family, target := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.As16(), Port: port})
	if addr.Is4() {
		family, target = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
	}
	file := os.NewFile(uintptr(check(unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))), host)
	defer file.Close()
	if err := unix.Connect(int(file.Fd()), target); err != nil {
		panic(err)
	}
	conn := check(net.FileConn(file))
	t.Cleanup(func() { conn.Close() })
	return conn
}

func listen(t *testing.T, address string) net.Listener {
	l, err := net.Listen("tcp", address)
	if err != nil {
		t.Skipf("cannot listen: %v", err)
	}
	t.Cleanup(func() { l.Close() })
	_ = l.(*net.TCPListener).SetDeadline(time.Now().Add(time.Minute))
	return l
}

func wantNext(t *testing.T, l net.Listener, client net.Conn) {
	t.Helper()
	conn := check(l.Accept())
	defer conn.Close()
	if got, want := endpoint(conn.RemoteAddr()), endpoint(client.LocalAddr()); got != want {
		t.Errorf("accepted %v, want %v", got, want)
	}
}

func everyone(netip.Addr) bool { return true }

// eachWay runs a test for each kind of client socket, with netlink and without.
func eachWay(t *testing.T, test func(t *testing.T, l net.Listener, host string)) {
	for _, host := range []string{"127.0.0.1", "::ffff:127.0.0.1", "::1"} {
		for _, source := range []string{"netlink", "proc"} {
			t.Run(host+"/"+source, func(t *testing.T) {
				l := Listener(listen(t, net.JoinHostPort(host, "0")), everyone, nil)
				defer l.Close()
				if source == "proc" {
					l.(*listener).sockets.close()
				}
				test(t, l, host)
			})
		}
	}
}

func TestAdmitsOurUserButNotAPeerThatHasClosed(t *testing.T) {
	eachWay(t, func(t *testing.T, l net.Listener, host string) {
		dial(t, l, host).Close()
		reset := dial(t, l, host).(*net.TCPConn)
		_ = reset.SetLinger(0)
		reset.Close()
		wantNext(t, l, dial(t, l, host))
	})
}

func TestRefusesAnotherUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("acting as a second user needs root")
	}
	eachWay(t, func(t *testing.T, l net.Listener, host string) {
		var stranger net.Conn
		onOwnThread(func() {
			_ = unix.Setfsuid(12345) // whose new sockets are
			stranger = dial(t, l, host)
		})
		wantNext(t, l, dial(t, l, host))
		if _, err := stranger.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("the stranger read %v, want EOF", err)
		}
	})
}

func TestNetlinkFindsTheSocketAndNotAListener(t *testing.T) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		t.Skipf("no netlink: %v", err)
	}
	unix.Close(fd)
	var table socketTable
	defer table.close()
	for _, host := range []string{"127.0.0.1", "::ffff:127.0.0.1", "::1"} {
		l := listen(t, net.JoinHostPort(host, "0"))
		from, to := endpoint(dial(t, l, host).LocalAddr()), endpoint(l.Addr())
		if s, ok := table.ask(from, to); !ok || s != (socket{open: true, uid: uint32(os.Geteuid())}) {
			t.Errorf("%s: found %+v, %v", host, s, ok)
		}
		if s, ok := table.ask(to, netip.AddrPortFrom(to.Addr(), 1)); ok {
			t.Errorf("%s: took the listener for a peer: %+v", host, s)
		}
	}
}

func TestOtherHostsNeedToBeAllowed(t *testing.T) {
	if _, err := exec.LookPath("ip"); err != nil {
		t.Skip("ip, of iproute2, is missing")
	}
	ip := func(commands ...string) {
		batch := exec.Command("ip", "-batch", "-")
		batch.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
		if output, err := batch.CombinedOutput(); err != nil {
			panic(string(output))
		}
	}
	dialFrom := func(l net.Listener, source string) net.Conn {
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(source)}, Timeout: time.Minute}
		conn := check(dialer.Dial("tcp", l.Addr().String()))
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	var unshared error
	onOwnThread(func() {
		unshared = unix.Unshare(unix.CLONE_NEWNET)
		if unshared != nil {
			return
		}
		ip("link set lo up", "link add near type veth peer name far", "link set near up",
			"addr add 192.0.2.1/24 dev near", "addr add 192.0.2.2/24 dev near")
		l := Listener(check(net.Listen("tcp", "192.0.2.1:0")), func(a netip.Addr) bool {
			return a == netip.MustParseAddr("192.0.2.2") || a == netip.MustParseAddr("192.0.2.4")
		}, nil)
		defer l.Close()
		defer time.AfterFunc(time.Minute, func() { l.Close() }).Stop()

		// An allowed address of our own is no way round the check of the user.
		dialFrom(l, "192.0.2.2").Close()
		wantNext(t, l, dialFrom(l, "192.0.2.2"))

		home := check(os.Open("/proc/thread-self/ns/net"))
		defer home.Close()
		enter := func(ns *os.File) { check(0, unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET)) }
		check(0, unix.Unshare(unix.CLONE_NEWNET))
		away := check(os.Open("/proc/thread-self/ns/net"))
		defer away.Close()
		enter(home)
		move := exec.Command("ip", "link", "set", "far", "netns", "/proc/self/fd/3")
		move.ExtraFiles = []*os.File{away}
		check(move.Output())
		enter(away)
		ip("link set far up", "addr add 192.0.2.3/24 dev far", "addr add 192.0.2.4/24 dev far")
		dialFrom(l, "192.0.2.3")
		friend := dialFrom(l, "192.0.2.4")
		enter(home)
		wantNext(t, l, friend)
	})
	if unshared != nil {
		t.Skipf("cannot make a network namespace: %v", unshared)
	}
}

// failing is a listener whose Accept fails a few times first.
type failing struct {
	net.Listener
	failures []syscall.Errno
}

func (l *failing) Accept() (net.Conn, error) {
	if len(l.failures) == 0 {
		return l.Listener.Accept()
	}
	err := &net.OpError{Op: "accept", Err: os.NewSyscallError("accept4", l.failures[0])}
	l.failures = l.failures[1:]
	return nil, err
}

func TestAcceptRidesOutOnlyErrorsThatPass(t *testing.T) {
	failures := []syscall.Errno{syscall.EINVAL, syscall.EMFILE, syscall.ECONNABORTED, syscall.EMFILE}
	l := Listener(&failing{listen(t, "127.0.0.1:0"), failures}, nil, nil)
	if _, err := l.Accept(); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("error %v, want EINVAL", err)
	}
	wantNext(t, l, dial(t, l, "127.0.0.1"))
	l.Close()
	if _, err := l.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("error %v after Close", err)
	}
}
