//go:build !linux

package wire

import (
	"errors"
	"net"
	"os"
	"syscall"
)

func sharedMemory() (*os.File, error) { return nil, errors.New("shared memory needs Linux") }

func receive(uintptr, []byte, []byte) (n, controlSize, flags int, _ syscall.Errno) {
	return 0, 0, 0, syscall.ENOSYS
}

func transmit(uintptr, []byte) (int, syscall.Errno) { return 0, syscall.ENOSYS }

func acknowledgements(*net.TCPConn) (bytes uint64, awaited bool) { return 0, false }

func hasUnread(*net.TCPConn) bool { return false }
