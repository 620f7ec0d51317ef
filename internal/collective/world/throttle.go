package world

import (
	"sync/atomic"
	"time"
)

// throttleInterval is short enough for a hang timeout of one second.
const throttleInterval = 200 * time.Millisecond

// A Throttle limits how often a rank reports progress. Asking it is cheap enough for any loop, and once nobody asks it
// wakes nothing.
type Throttle struct{ closed atomic.Bool }

// Allow reports whether it is time for another report.
func (t *Throttle) Allow() bool { return !t.closed.Load() && t.close() }

func (t *Throttle) close() bool {
	if t.closed.Swap(true) {
		return false
	}
	time.AfterFunc(throttleInterval, func() { t.closed.Store(false) })
	return true
}
