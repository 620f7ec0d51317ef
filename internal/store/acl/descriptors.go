package acl

import (
	"fmt"
	"math"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// descriptors is how many this process may have open.
func descriptors() int {
	limit := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
	return int(min(limit.Cur, math.MaxInt32))
}

// CheckDescriptors reports an error if keeping a connection would eat into the process's last descriptors,
// which the job needs for its pipes, its files and its shared memory.
func CheckDescriptors(conn net.Conn) error {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return nil
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	// The kernel hands out the lowest free number, so all those below it are in use. The connection's own number
	// is not enough: if a server moves each connection to another descriptor, all arrive on the same low one.
	highest := descriptors()
	_ = raw.Control(func(fd uintptr) {
		if next, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0); err == nil {
			highest = max(int(fd), next)
			_ = unix.Close(next)
		}
	})
	return CheckNumber(highest)
}

// CheckNumber reports an error if fd is one of those last descriptors. A server that moves a connection must check the
// new number, since another goroutine may have taken the free one that CheckDescriptors saw.
func CheckNumber(fd int) error {
	if limit := descriptors(); fd >= limit-min(limit/8, 1024) {
		return fmt.Errorf("muster is close to its limit of %d open files: raise the hard limit (ulimit -Hn)", limit)
	}
	return nil
}
