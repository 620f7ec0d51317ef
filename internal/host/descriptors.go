package host

import "golang.org/x/sys/unix"

// GrowDescriptorTable makes room for this many descriptors, without waiting. Linux doubles a process's table whenever
// it is full, from 64, and in one that has threads each doubling waits some milliseconds for every CPU.
func GrowDescriptorTable(count int) {
	const initial = 64
	if count <= initial {
		return
	}
	go func() {
		if fd, err := unix.FcntlInt(uintptr(unix.Stderr), unix.F_DUPFD_CLOEXEC, count); err == nil {
			_ = unix.Close(fd)
		}
	}()
}
