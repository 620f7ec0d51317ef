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
		lobby, began := NewLobby(2, patience), time.Now()
		stalled, slow, second, third := new(visitor), new(visitor), new(visitor), new(visitor)
		lobby.Enter(stalled)
		for range 10 {
			quick := new(visitor)
			lobby.Enter(quick)
			lobby.Leave(quick)
		}
		if stalled.closed || time.Since(began) > 0 {
			t.Errorf("with a seat free, the others took %s, and closed is %t", time.Since(began), stalled.closed)
		}

		lobby.Enter(slow)
		time.AfterFunc(time.Second, func() { lobby.Leave(slow) })
		if lobby.Enter(second); stalled.closed || slow.closed || time.Since(began) != time.Second {
			t.Errorf("a seat that came free was taken after %s; closed are %t, %t", time.Since(began), stalled.closed, slow.closed)
		}

		if lobby.Enter(third); !stalled.closed || second.closed || time.Since(began) != patience {
			t.Errorf("after %s in a full lobby, closed are %t, %t", time.Since(began), stalled.closed, second.closed)
		}
		if lobby.Leave(stalled) || !lobby.Leave(second) {
			t.Error("Leave does not tell who gave way")
		}
	})
}
