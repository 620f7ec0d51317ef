package acl

import (
	"testing"
	"testing/synctest"
	"time"
)

type visitor struct{ closed bool }

func (v *visitor) Close() error { v.closed = true; return nil }

func TestAGuestGivesWayOnlyToACrowdAndWhenItHasHadItsTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const patience = 5 * time.Second
		lobby, began := NewLimiter(2, patience), time.Now()
		stalled, slow, second, third := new(visitor), new(visitor), new(visitor), new(visitor)
		lobby.Admit(stalled)
		for range 10 {
			quick := new(visitor)
			lobby.Admit(quick)
			lobby.Release(quick)
		}
		if stalled.closed || time.Since(began) > 0 {
			t.Errorf("with a seat free, the others took %s, and closed is %t", time.Since(began), stalled.closed)
		}

		lobby.Admit(slow)
		time.AfterFunc(time.Second, func() { lobby.Release(slow) })
		if lobby.Admit(second); stalled.closed || slow.closed || time.Since(began) != time.Second {
			t.Errorf("a seat that came free was taken after %s; closed are %t, %t", time.Since(began), stalled.closed, slow.closed)
		}

		if lobby.Admit(third); !stalled.closed || second.closed || time.Since(began) != patience {
			t.Errorf("after %s in a full lobby, closed are %t, %t", time.Since(began), stalled.closed, second.closed)
		}
		if lobby.Release(stalled) || !lobby.Release(second) {
			t.Error("Release does not tell who gave way")
		}
	})
}
