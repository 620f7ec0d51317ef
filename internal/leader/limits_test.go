package leader

import (
	"slices"
	"strings"
	"testing"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

func TestTheFirstRequestPastALimitIsRefused(t *testing.T) {
	numbered := func(message any) func(int) wire.Frame {
		return func(i int) wire.Frame { return wire.Frame{Message: message, Call: uint64(i + 2), Client: driverClient} }
	}
	repeated := func(message any) func(int) wire.Frame {
		return func(int) wire.Frame { return numbered(message)(0) }
	}
	longest := make([]byte, store.MaxKeySize)
	for _, c := range []struct {
		taken   int
		request func(i int) wire.Frame
		refusal string
	}{
		{proto.MaxWaits, numbered(proto.Get{}), "4096 requests of this client are waiting"},
		{1, repeated(proto.Get{}), "still unanswered"},
		{0, numbered(proto.Get{Key: append(longest, 0)}), "has 8193 bytes, and the most is 8192"},
		{0, numbered(proto.Wait{Keys: slices.Repeat([][]byte{longest}, maxWaitBytes/len(longest))}), "more than 268435456 bytes"},
		{proto.MaxTasks, numbered(proto.Submit{}), "4096 tasks of this driver"},
		{1, repeated(proto.Submit{}), "still unanswered"},
		{maxInspections, numbered(proto.Inspect{Depth: proto.Stacks}), "4 inspections"},
		{1, numbered(proto.Exec{}), "one agent"},
		{0, numbered(wire.TooLarge{Name: "Wait", Bytes: 1 << 30}), "Wait has 1073741824 bytes"},
		{pool.MaxUnackedPerRank * stageRanks, func(i int) wire.Frame {
			return wire.Frame{Message: proto.Output{Driver: driverClient}, Call: uint64(i + 2), Client: 1, Body: wire.Bytes([]byte("\n"))}
		}, "yet to acknowledge 64 messages"},
		{maxClients - 3, func(i int) wire.Frame {
			return wire.Frame{Message: proto.Hello{Version: wire.Version, Rank: job.Nobody}, Call: 1, Client: uint32(i + 10)}
		}, "65536 clients"},
	} {
		onStage(t, job.Serve, func(s *stage) {
			frames := make([]wire.Frame, c.taken)
			for i := range frames {
				frames[i] = c.request(i)
			}
			if refusal := firstRefusal(s.say(0, frames...)); refusal != "" {
				t.Errorf("within the limit: %s", refusal)
			}
			if refusal := firstRefusal(s.say(0, c.request(c.taken))); !strings.Contains(refusal, c.refusal) || s.ending() != nil {
				t.Errorf("got %q and %v, want %q", refusal, s.ending(), c.refusal)
			}
		})
	}
}

func firstRefusal(frames []wire.Frame) string {
	for _, f := range frames {
		if failure, failed := f.Message.(proto.Error); failed {
			return failure.Message
		}
	}
	return ""
}

func TestTasksOfDriversThatHaveLeftCount(t *testing.T) {
	onStage(t, job.Serve, func(s *stage) {
		var frames []wire.Frame
		for driver := range uint32(16) {
			frames = append(frames, wire.Frame{Message: proto.Hello{Version: wire.Version, Rank: job.Nobody}, Client: 10 + driver})
			for call := range uint64(proto.MaxTasks) {
				frames = append(frames, wire.Frame{Message: proto.Submit{Ranks: job.RankSet{0}}, Call: call + 1, Client: 10 + driver})
			}
			frames = append(frames, wire.Frame{Message: proto.Detach{}, Client: 10 + driver})
		}
		if refusal := firstRefusal(s.say(0, frames...)); refusal != "" {
			t.Errorf("within the limit: %s", refusal)
		}
		if reply, _ := s.ask(driverClient, 2, proto.Submit{}).(proto.Error); !strings.Contains(reply.Message, "65536 tasks of the pool") {
			t.Errorf("got %+v", reply)
		}
	})
}

func TestWhatIsAnsweredOrRepeatedIsNotKept(t *testing.T) {
	onStage(t, job.Serve, func(s *stage) {
		s.ask(driverClient, 2, proto.Get{})
		s.ask(driverClient, 3, proto.Wait{Keys: [][]byte{{1}, {2}}})
		for call := range uint64(2) {
			s.ask(driverClient, call+2, proto.Cancel{})
		}
		c := s.clients[driverClient]
		if c.waitBytes != 0 || len(c.waits) != 0 || s.gangs[0].countKeyWaits() != 0 {
			t.Errorf("%d bytes of keys, and %d waits", c.waitBytes, len(c.waits))
		}
	})
}

func TestAnAgentSpeaksOnlyForItsOwnRanks(t *testing.T) {
	onStage(t, job.Run, func(s *stage) {
		successor := job.Process{Role: job.GangName, Rank: 2, Incarnation: 1}
		for _, p := range []job.Process{ofGang(0), driver, ofGang(job.Nobody), ofGang(-9), ofGang(stageRanks), successor} {
			s.say(1, wire.Frame{Message: job.Exited{Exit: job.Exit{Process: p, Code: 1}}})
			if s.ending() != nil {
				t.Errorf("node 1 ended the job in the name of %+v", p)
			}
		}
		s.say(1, wire.Frame{Message: job.Exited{Exit: job.Exit{Process: ofGang(2), Code: 1}}})
		if s.ending() == nil {
			t.Error("it was not believed about its own")
		}
	})
}

func TestAStartedAgentCannotTakeOverAClientThatAskedForNone(t *testing.T) {
	onStage(t, job.Run, func(s *stage) {
		s.ask(10, 0, proto.AgentStarted{Ticket: driverClient})
		if reply := s.ask(driverClient, 2, proto.Add{Delta: 1}); reply != (proto.Sum{Value: 1}) {
			t.Errorf("got %+v", reply)
		}
	})
}
