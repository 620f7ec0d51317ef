package leader

import (
	"fmt"
	"strings"
	"testing"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// Open MPI's clients of one port all publish under one name, which the server reads once for each.
func TestANameThatIsReadOnceHasAQueue(t *testing.T) {
	onStage(t, job.Run, func(s *stage) {
		publish, lookup := proto.Publish{Name: []byte("port"), Once: true}, proto.Lookup{Name: []byte("port")}
		got := fmt.Sprint(s.ask(1, 2, publish), s.ask(3, 2, publish), s.ask(4, 2, proto.Publish{Name: publish.Name}))
		got += fmt.Sprint(" ", s.ask(2, 2, lookup), s.ask(2, 3, lookup), s.ask(2, 4, lookup))
		if want := "{} <nil> the name is published already {} {} the name is not published"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestNamesAreBounded(t *testing.T) {
	onStage(t, job.Run, func(s *stage) {
		publish := func(i int) string {
			request := proto.Publish{Name: []byte{byte(i)}}
			return firstRefusal(s.say(0, wire.Frame{Message: request, Call: 2, Client: 1, Body: wire.Bytes(make([]byte, store.MaxValueSize))}))
		}
		const fit = maxNameBytes/store.MaxValueSize - 1
		for i := range fit {
			if refusal := publish(i); refusal != "" {
				t.Fatalf("within the limit: %s", refusal)
			}
		}
		if refusal := publish(fit); !strings.Contains(refusal, "more than 67108864 bytes") {
			t.Errorf("past the limit: %q", refusal)
		}
		s.ask(1, 2, proto.Unpublish{Name: []byte{0}})
		if refusal := publish(fit); refusal != "" {
			t.Errorf("with room again: %s", refusal)
		}
	})
}

func TestAFenceFailsWhenAMemberHasLeft(t *testing.T) {
	onStage(t, job.Run, func(s *stage) {
		fence := proto.Fence{Members: []job.MPIRanks{{World: 1, Ranks: job.RankSet{0, 1}}}}
		if reply := s.ask(1, 2, fence); reply != nil {
			t.Fatalf("alone in the fence: %v", reply)
		}
		waiting := firstRefusal(s.say(0, wire.Frame{Message: job.Exited{Exit: job.Exit{Process: ofGang(1), PID: 1}}}))
		if late := fmt.Sprint(s.ask(1, 3, fence)); waiting != "lost rank 1, which exited with status 0" || late != waiting {
			t.Errorf("the waiter got %q, and a later one %q", waiting, late)
		}
	})
}
