package collective

import (
	"sync/atomic"
	"time"
)

const (
	// A yield that takes slowYield gave another process a whole time slice.
	slowYield = time.Millisecond
	// After one, there are no yields for this many times its length, which bounds their share of a rank's time.
	yieldRespite = 20
)

var processStart = time.Now()

// rivals notices busy processes that share this rank's CPU and are none of its peers. Yielding to one costs a time
// slice, whereas a rank that sleeps gets the CPU back as soon as it is woken.
type rivals struct {
	until atomic.Int64 // since processStart
}

// yield offers the CPU to others, unless that has lately been dear.
func (r *rivals) yield() {
	before := time.Since(processStart)
	if int64(before) < r.until.Load() {
		return
	}
	yieldCPU()
	if taken := time.Since(processStart) - before; taken >= slowYield {
		r.until.Store(int64(before + min(yieldRespite*taken, time.Second)))
	}
}
