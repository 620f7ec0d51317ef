package launch

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/rendezvous"
)

type absentLeader struct{ knownAddress }

func (absentLeader) Find(ctx context.Context) (rendezvous.Contact, error) {
	<-ctx.Done()
	return rendezvous.Contact{}, ctx.Err()
}

// Both timers come due at once here, as they do in an agent that has been suspended.
func TestNoNoticeOfTheWaitFollowsItsVerdict(t *testing.T) {
	for range 500 {
		synctest.Test(t, func(t *testing.T) {
			var printed strings.Builder
			l := &launcher{console: output.NewConsole(&printed, &printed, output.Traits{}, nil)}
			l.Spec = job.Spec{Nodes: 2, StartTimeout: quietTime}
			l.place.node.Index, l.place.meeting = 1, absentLeader{}
			_, err := l.meet(t.Context())
			l.console.Say(err.Error())
			synctest.Wait()
			if !strings.HasSuffix(printed.String(), err.Error()+"\n") {
				t.Fatal(printed.String())
			}
		})
	}
}
