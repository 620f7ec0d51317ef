package c10d

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// A poller says which sockets are ready, for as long as they are. Go's own says only when they become so, which
// costs a read that finds nothing for each request.
type poller struct {
	fd, wakeFD int
	events     []unix.EpollEvent
}

func newPoller() (_ *poller, err error) {
	p := &poller{wakeFD: -1, events: make([]unix.EpollEvent, 256)}
	if p.fd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, err
	}
	if p.wakeFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err == nil {
		err = p.add(p.wakeFD)
	}
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// add watches a socket, for reading, until it is closed.
func (p *poller) add(fd int) error {
	return unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
}

// watch chooses between reading and writing.
func (p *poller) watch(fd int, writing bool) {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	if writing {
		event.Events = unix.EPOLLOUT
	}
	_ = unix.EpollCtl(p.fd, unix.EPOLL_CTL_MOD, fd, &event) // it cannot fail for a socket that was added
}

// remove comes before the socket is closed, since a child between fork and exec would keep it in the set.
func (p *poller) remove(fd int) { _ = unix.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, fd, nil) }

// wait appends the sockets that are ready to fds, once there are any or the time is up. It fails after interrupt.
func (p *poller) wait(fds []int, timeout time.Duration) ([]int, error) {
	n, _ := unix.EpollWait(p.fd, p.events, int(max(timeout, 0).Milliseconds())+1) // only a signal makes it fail
	for _, event := range p.events[:max(n, 0)] {
		if int(event.Fd) == p.wakeFD {
			return nil, net.ErrClosed
		}
		fds = append(fds, int(event.Fd))
	}
	return fds, nil
}

func (p *poller) interrupt() { _, _ = unix.Write(p.wakeFD, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

func (p *poller) close() {
	_ = unix.Close(p.fd)
	_ = unix.Close(p.wakeFD)
}
