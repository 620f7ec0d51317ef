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
			s.say(rank/2, wire.Frame{Message: job.Exited{Exit: job.Exit{Rank: rank, Stopped: true}}})
		}
		for node := range s.agents {
			s.say(node, wire.Frame{Message: job.Cleared{Node: node}})
		}
		s.agents[0].Close()
		restart := proto.Open{Worker: job.Command{Args: []string{"w"}}, Restart: true}
		if got := firstRefusal(s.say(1, wire.Frame{Message: restart, Call: 2, Client: lateClient})); !strings.HasSuffix(got, "has ended: the cause") {
			t.Errorf("got %q", got)
		}
	})
}

func TestAPoolThatBreaksTwiceStillNamesACause(t *testing.T) {
	onStage(t, job.Drive, func(s *stage) {
		s.loop.Call(func() { s.Spec.Program = job.Command{} }) // as where a client names the workers
		for node := range s.agents {
			s.say(node, wire.Frame{Message: job.Failed{ExitCode: job.ExitInternal, Message: "the cause"}})
		}
		if reply, _ := s.ask(driverClient, 2, proto.Submit{}).(proto.Error); !strings.HasSuffix(reply.Message, "the cause") {
			t.Errorf("got %q", reply.Message)
		}
	})
}
