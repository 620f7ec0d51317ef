package acl

import (
	"testing"
	"testing/synctest"
	"time"
)

type connection struct{ closed bool }

func (v *connection) Close() error { v.closed = true; return nil }

func TestTheOldestIsClosedOnlyWhenAllSlotsAreTakenAndItsGraceIsOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const grace = 5 * time.Second
		limiter, began := NewLimiter(2, grace), time.Now()
		stalled, slow, second, third := new(connection), new(connection), new(connection), new(connection)
		limiter.Admit(stalled)
		for range 10 {
			quick := new(connection)
			limiter.Admit(quick)
			limiter.Release(quick)
		}
		if stalled.closed || time.Since(began) > 0 {
			t.Errorf("with a slot free, the others took %s, and closed is %t", time.Since(began), stalled.closed)
		}

		limiter.Admit(slow)
		time.AfterFunc(time.Second, func() { limiter.Release(slow) })
		limiter.Admit(second)
		if stalled.closed || slow.closed || time.Since(began) != time.Second {
			t.Errorf("a slot that came free was taken after %s; closed are %t, %t", time.Since(began), stalled.closed, slow.closed)
		}

		limiter.Admit(third)
		if !stalled.closed || second.closed || time.Since(began) != grace {
			t.Errorf("after %s in a full limiter, closed are %t, %t", time.Since(began), stalled.closed, second.closed)
		}
		if limiter.Release(stalled) || !limiter.Release(second) {
			t.Error("Release does not tell who was closed")
		}
	})
}
