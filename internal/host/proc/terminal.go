package proc

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// Terminal reports whether this process has a controlling terminal, and whether it is in the foreground there,
// where a SIGINT is most likely a Ctrl-C.
func Terminal() (present, foreground bool) {
	fd, err := syscall.Open("/dev/tty", syscall.O_RDONLY|syscall.O_CLOEXEC|syscall.O_NONBLOCK, 0)
	if err != nil {
		return false, false
	}
	defer syscall.Close(fd)
	group, err := unix.IoctlGetInt(fd, unix.TIOCGPGRP)
	return true, err == nil && int(int32(group)) == syscall.Getpgrp()
}

// StdinInBackground reports whether stdin is a terminal that this process is in the background of.
func StdinInBackground() bool {
	present, foreground := Terminal()
	return present && !foreground && IsTerminal(os.Stdin)
}

// IsTerminal leaves f's blocking mode alone, which its Fd method may not.
func IsTerminal(f *os.File) (is bool) {
	if raw, err := f.SyscallConn(); err == nil {
		raw.Control(func(fd uintptr) { is = term.IsTerminal(int(fd)) })
	}
	return is
}
