package collective

import (
	"sync"

	"golang.org/x/sys/unix"
)

// raisable is the soft limit on open files that ReserveDescriptors may raise. Any other is the program's own choice.
var raisable struct {
	sync.Mutex
	limit uint64 // 0 for none
}

// RaiseFileLimitOnDemand is for a process whose soft limit on open files Go's runtime has not left raised.
func RaiseFileLimitOnDemand() {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	raisable.Lock()
	defer raisable.Unlock()
	raisable.limit = limit.Cur
}

// ReserveDescriptors reports whether n more files can be opened. It raises the limit only if they cannot otherwise: a
// program that uses select(2) relies on it, and children inherit it.
func ReserveDescriptors(n int) bool {
	raisable.Lock()
	defer raisable.Unlock()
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
	if n == 0 || raisable.limit == 0 || limit.Cur != raisable.limit {
		return n == 0
	}
	needed := limit.Cur + uint64(n)
	limit.Cur = min(needed+uint64(n), limit.Max)
	raisable.limit = limit.Cur
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &limit) == nil && needed <= limit.Max
}

// reserveDescriptors precedes each step that opens one. It allows for the links that are being made at the same time.
func (e *Endpoint) reserveDescriptors() { ReserveDescriptors(min(4*e.config.Size, 64)) }
