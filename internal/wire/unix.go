package wire

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
)

// unixStream passes descriptors along with bytes. They are sent with a frame's first byte, so they have arrived
// by the time that its prefix is parsed.
type unixStream struct {
	*net.UnixConn
	raw     syscall.RawConn
	control [128]byte
	arrived []*os.File
}

func newUnixStream(conn *net.UnixConn) *unixStream {
	raw, _ := conn.SyscallConn() // fails only for a nil connection
	return &unixStream{UnixConn: conn, raw: raw}
}

func (s *unixStream) Write(p []byte) (n int, err error) {
	var errno syscall.Errno
	err = s.raw.Write(func(fd uintptr) bool {
		for errno = 0; errno == 0 && n < len(p); {
			var sent int
			sent, errno = transmit(fd, p[n:])
			n += sent
		}
		return errno != syscall.EAGAIN
	})
	if err == nil && errno != 0 {
		err = os.NewSyscallError("send", errno)
	}
	return n, err
}

func (s *unixStream) Read(p []byte) (n int, err error) {
	var controlSize, flags int
	var errno syscall.Errno
	err = s.raw.Read(func(fd uintptr) bool {
		n, controlSize, flags, errno = receive(fd, p, s.control[:])
		return errno != syscall.EAGAIN
	})
	if err == nil && errno != 0 {
		err = os.NewSyscallError("receive", errno)
	} else if err == nil && n == 0 {
		err = io.EOF
	}
	if controlSize > 0 {
		messages, _ := syscall.ParseSocketControlMessage(s.control[:controlSize])
		for _, message := range messages {
			fds, _ := syscall.ParseUnixRights(&message)
			for _, fd := range fds {
				s.arrived = append(s.arrived, os.NewFile(uintptr(fd), "passed descriptor"))
			}
		}
	}
	if flags&syscall.MSG_CTRUNC != 0 || len(s.arrived) > 2*maxFiles {
		return 0, violationf("too many open files to take the descriptors that it sent")
	}
	return n, err
}

// claim makes a body of the next descriptors.
func (s *unixStream) claim(count int, size int64) (*Blob, error) {
	if s == nil || len(s.arrived) < count {
		return nil, violationf("a frame came without its descriptors")
	}
	files := s.arrived[:count:count]
	s.arrived = s.arrived[count:]
	if size > 0 {
		if _, err := files[0].ReadAt(make([]byte, 1), size-1); err != nil {
			Files(files...).Release()
			return nil, violationf("a frame's shared memory does not hold its %d bytes", size)
		}
	}
	return received(files, size)
}

func (s *unixStream) discard() {
	if s != nil {
		Files(s.arrived...).Release()
		s.arrived = nil
	}
}

var errTooManyInFlight = errors.New("too many descriptors in flight: raise the limit on open files")

func (s *unixStream) writeWithFiles(head []byte, files []*os.File) error {
	fds := make([]int, len(files))
	for i, f := range files {
		fds[i] = int(f.Fd())
	}
	n, _, err := s.WriteMsgUnix(head, syscall.UnixRights(fds...), nil)
	runtime.KeepAlive(files)
	if errors.Is(err, syscall.ETOOMANYREFS) { // the link is sound, so its reader would never notice
		return errTooManyInFlight
	}
	if err == nil && n < len(head) {
		_, err = s.Write(head[n:])
	}
	return err
}

// SocketPair returns a connected socket, and its other end as a file for a child to inherit.
func SocketPair() (*net.UnixConn, *os.File, error) {
	syscall.ForkLock.RLock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fds[0])
		syscall.CloseOnExec(fds[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	theirs := os.NewFile(uintptr(fds[1]), "socket")
	ours, err := Adopt(os.NewFile(uintptr(fds[0]), "socket"))
	if err != nil {
		theirs.Close()
	}
	return ours, theirs, err
}

// Adopt turns a file that is a Unix socket into a connection, and closes the file.
func Adopt(f *os.File) (*net.UnixConn, error) {
	defer f.Close()
	conn, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	unix, ok := conn.(*net.UnixConn)
	if !ok {
		conn.Close()
		return nil, fmt.Errorf("%s is not a Unix socket", f.Name())
	}
	return unix, nil
}
