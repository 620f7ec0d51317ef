package ssh

import (
	"net"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/muster/muster/internal/wire"
)

func TestAnAgentGivesUpOnALauncherThatNeverBriefsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		defer theirs.Close()
		u := &uplink{conn: wire.NewConn(ours)}
		if _, err := u.takeBrief(); err == nil || !strings.Contains(err.Error(), "silent for 30s") {
			t.Errorf("got %v", err)
		}
	})
}
