package pmix

import (
	"io"
	"syscall"
)

// acknowledge has TCP confirm at once what has been read. Clients leave Nagle's algorithm on, so after a request that
// gets no prompt reply, their next would be held back for 40 ms.
func acknowledge(conn io.Reader) {
	if socket, is := conn.(syscall.Conn); is {
		if raw, err := socket.SyscallConn(); err == nil {
			raw.Control(func(fd uintptr) { syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_QUICKACK, 1) })
		}
	}
}
