package leader

import (
	"strings"
	"testing"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

func TestARestartAfterTheLeadersOwnAgentHasLeftGetsTheVerdict(t *testing.T) {
	onStage(t, job.Serve, func(s *stage) {
		const lateClient = 10
		s.say(1, wire.Frame{Message: proto.Hello{Version: wire.Version, Rank: job.Nobody}, Client: lateClient})
		s.say(0, wire.Frame{Message: job.Failed{ExitCode: job.ExitInternal, Message: "the cause"}})
		for rank := range stageRanks {
			s.say(rank/2, wire.Frame{Message: s.stopped(rank)})
		}
		for node := range s.links {
			s.say(node, wire.Frame{Message: job.Cleared{Role: job.GangName, Node: node}})
		}
		s.links[0].Close()
		restart := proto.Open{Worker: job.Command{Args: []string{"w"}}, Restart: true}
		if got := firstRefusal(s.say(1, wire.Frame{Message: restart, Call: 2, Client: lateClient})); !strings.HasSuffix(got, "has ended: the cause") {
			t.Errorf("got %q", got)
		}
	})
}
