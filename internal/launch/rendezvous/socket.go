package rendezvous

import (
	"context"
	"io"

	"golang.org/x/sys/unix"
)

// borrowed reads and writes an inherited socket until a context ends. Package net would make the socket
// non-blocking, also for the MPI program that gets it next, and an os.File would close it when collected.
type borrowed struct {
	ctx context.Context
	fd  int
}

func isSocket(fd int) bool {
	var stat unix.Stat_t
	return unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFSOCK
}

func (b borrowed) Read(p []byte) (int, error) {
	n, err := b.when(unix.POLLIN, func() (int, error) {
		n, _, err := unix.Recvfrom(b.fd, p, unix.MSG_DONTWAIT)
		return n, err
	})
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

func (b borrowed) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = b.when(unix.POLLOUT, func() (int, error) {
			return unix.SendmsgN(b.fd, p[written:], nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
		})
		written += n
	}
	return written, err
}

// when repeats a call that does not block until the socket is ready for it.
func (b borrowed) when(event int16, call func() (int, error)) (int, error) {
	const lookAtContextEvery = 20 // milliseconds
	for b.ctx.Err() == nil {
		if n, err := call(); err != unix.EAGAIN && err != unix.EINTR {
			return max(n, 0), err
		}
		if _, err := unix.Poll([]unix.PollFd{{Fd: int32(b.fd), Events: event}}, lookAtContextEvery); err != nil && err != unix.EINTR {
			return 0, err
		}
	}
	return 0, context.Cause(b.ctx)
}
