package collective

import (
	"sync/atomic"
	"time"
)

const (
	// A yield that takes slowYield gave another process a whole time slice.
	slowYield = time.Millisecond
	// After one, there are no yields for this many times its length, which bounds their share of a rank's time.
	yieldBackoff = 20
)

var processStart = time.Now()

// yielder notices busy processes that share this rank's CPU and are none of its peers. Yielding to one costs a time
// slice, whereas a rank that sleeps gets the CPU back as soon as it is woken.
type yielder struct {
	until atomic.Int64 // since processStart
}

// yield offers the CPU to others, unless a recent yield was slow.
func (r *yielder) yield() {
	before := time.Since(processStart)
	if int64(before) < r.until.Load() {
		return
	}
	yieldCPU()
	if taken := time.Since(processStart) - before; taken >= slowYield {
		r.until.Store(int64(before + min(yieldBackoff*taken, time.Second)))
	}
}
