package host

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// spareAddressSpace lets Go's heap grow once: it reserves 64 MiB at a time.
	spareAddressSpace = 72 << 20
	// spareThreads covers those that an agent has yet to start, its keeper's, and one rank.
	spareThreads = 16
)

// CheckLimits returns an error if `ulimit -v` or `ulimit -u` leaves too little for a job. Go's runtime cannot report
// either as an error: it crashes.
func CheckLimits() error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_AS, &limit) == nil && limit.Cur < math.MaxInt64 {
		spare, err := unix.Mmap(-1, 0, spareAddressSpace, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			return fmt.Errorf("too little address space: ulimit -v is %d KiB; raise it to 1.5 GiB or more", limit.Cur>>10)
		}
		_ = unix.Munmap(spare)
	}
	// The limit does not bind root. It is usually far above the machine's count of threads, which is quick to read.
	if os.Getuid() == 0 || unix.Getrlimit(unix.RLIMIT_NPROC, &limit) != nil || allThreads()+spareThreads <= limit.Cur {
		return nil
	}
	if used := userThreads(); used+spareThreads > limit.Cur {
		return fmt.Errorf("too few processes allowed: ulimit -u is %d, you have %d processes and threads, and a job needs at least %d more",
			limit.Cur, used, spareThreads)
	}
	return nil
}

func allThreads() (count uint64) {
	_, rest, _ := strings.Cut(read(root(), "proc/loadavg"), "/")
	total, _, _ := strings.Cut(rest, " ")
	count, _ = strconv.ParseUint(total, 10, 64)
	return count
}

func userThreads() (count uint64) {
	folders, _ := fs.Glob(root(), "proc/[0-9]*/task")
	for _, folder := range folders {
		var stat syscall.Stat_t
		if syscall.Stat("/"+folder, &stat) == nil && int(stat.Uid) == os.Getuid() {
			count += max(uint64(stat.Nlink), 2) - 2 //nolint:unconvert // its type differs by CPU; all links but two are threads
		}
	}
	return count
}
