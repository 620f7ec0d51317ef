package collective

import "golang.org/x/sys/unix"

// ReserveDescriptors raises the soft limit on open files if fewer than n are left, and reports whether there are that
// many now. The limit is otherwise left alone: a program that uses select(2) relies on it, and children inherit it.
func ReserveDescriptors(n int) bool {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return true
	}
	// Counting them in /proc would itself take one.
	for fd := int(limit.Cur) - 1; fd >= 0 && n > 0; fd-- {
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err != nil {
			n--
		}
	}
	if n == 0 {
		return true
	}
	needed := limit.Cur + uint64(n)
	limit.Cur = min(needed+uint64(n), limit.Max)
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &limit) == nil && needed <= limit.Max
}

// reserveDescriptors precedes each step that opens one. It allows for the links that are being made at the same time.
func (e *Endpoint) reserveDescriptors() { ReserveDescriptors(min(4*e.config.Size, 64)) }
