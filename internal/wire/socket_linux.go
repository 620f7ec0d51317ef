package wire

import (
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These calls are on sockets that never block, so the scheduler is not told of them. Telling it wakes its monitor
// thread, which in a process that is idle between frames costs as much as the call.

func receive(fd uintptr, p, control []byte) (n, controlSize, flags int, _ syscall.Errno) {
	vector := syscall.Iovec{Base: &p[0]}
	vector.SetLen(len(p))
	header := syscall.Msghdr{Iov: &vector, Iovlen: 1, Control: &control[0]}
	header.SetControllen(len(control))
	got, _, errno := syscall.RawSyscall(syscall.SYS_RECVMSG, fd, uintptr(unsafe.Pointer(&header)), syscall.MSG_CMSG_CLOEXEC|syscall.MSG_DONTWAIT)
	if errno != 0 {
		return 0, 0, 0, errno
	}
	return int(got), int(header.Controllen), int(header.Flags), 0
}

func transmit(fd uintptr, p []byte) (int, syscall.Errno) {
	const flags = syscall.MSG_NOSIGNAL | syscall.MSG_DONTWAIT
	sent, _, errno := syscall.RawSyscall6(syscall.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(sent), 0
}

// acknowledgements returns how many bytes the peer's host has acknowledged, and whether an answer is awaited: to
// data, or to the probe of a window that it has closed.
func acknowledgements(socket *net.TCPConn) (bytes uint64, awaited bool) {
	if raw, err := socket.SyscallConn(); err == nil {
		raw.Control(func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				bytes, awaited = info.Bytes_acked, info.Probes > 0 || info.Unacked > 0 && info.Last_ack_recv >= info.Last_data_sent
			}
		})
	}
	return bytes, awaited
}

// hasUnread reports whether bytes have arrived that this process is yet to read.
func hasUnread(socket *net.TCPConn) (unread bool) {
	if raw, err := socket.SyscallConn(); err == nil {
		raw.Control(func(fd uintptr) {
			bytes, _ := unix.IoctlGetUint32(int(fd), unix.SIOCINQ)
			unread = bytes > 0
		})
	}
	return unread
}
