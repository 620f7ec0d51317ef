package launch

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/port"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/launch/rendezvous"
	"github.com/muster/muster/internal/leader"
	"github.com/muster/muster/internal/wire/proto"
)

// An agent that has lost its leader, and has stopped its ranks, tries the candidates in order, and leads if it comes to
// itself. Whether that leader may run ranks is for its state machine to say.

// listenAsCandidate opens the port at which this agent would lead. Those who come early wait in its backlog, while a
// refusal tells them at once that the agent is gone.
func (l *launcher) listenAsCandidate() (err error) {
	if l.Spec.FailsOver() && l.standby == nil {
		l.standby, err = port.Listen("", 0, l.Spec.Ports)
	}
	return err
}

func (l *launcher) candidatePort() int {
	if l.standby == nil {
		return 0
	}
	return port.Of(l.standby)
}

// failOver returns a membership under the next leader.
func (l *launcher) failOver(ctx context.Context, last membership, next proto.Successors, from leader.Predecessor) (membership, error) {
	if next.Moved {
		return l.rejoin(ctx, last, next.Candidates[0].Addrs)
	}
	l.follows, l.jobID = next.Succession, last.welcome.Job
	l.console.Say("waiting: " + from.Cause.Lines[0] + "; looking for the next")
	for _, candidate := range next.Candidates {
		if candidate.Node == l.place.node.Index {
			listener := l.standby
			l.standby, l.place.node.Index, l.place.speaks = nil, 0, true
			return l.succeed(listener, last.secret, from)
		}
		if m, err := l.followCandidate(ctx, rendezvous.Contact{Addrs: candidate.Addrs, Secret: last.secret}); err == nil {
			return m, nil
		}
	}
	return membership{}, cmp.Or(context.Cause(ctx), error(verdictError(from.Cause)))
}

// followCandidate gives one the time to lose the old leader too.
func (l *launcher) followCandidate(ctx context.Context, contact rendezvous.Contact) (membership, error) {
	ctx, cancel := context.WithTimeout(ctx, l.Spec.StopTime())
	defer cancel()
	for {
		m, err := l.join(ctx, contact)
		_, passing := errors.AsType[notYet](err)
		if !passing || errors.Is(err, syscall.ECONNREFUSED) {
			return m, err
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			return m, ctx.Err()
		}
	}
}

func (l *launcher) succeed(listener net.Listener, secret []byte, from leader.Predecessor) (membership, error) {
	addrs := addressesOf(listener)
	id, name := l.jobID, l.successorName() // the work may outlast the wait for it
	posted := sync.OnceValue(func() string {
		state.Withdraw(id)
		path, _ := state.PostLeader(name, addrs)
		return path
	})
	withinWaitLimit(func() { posted() })
	m, err := l.startLeader(listener, addrs, secret, &from)
	ctx, cancel := context.WithCancel(context.Background())
	go l.announceMove(ctx, addrs, secret)
	m.release = func() {
		cancel()
		withinWaitLimit(func() { os.Remove(posted()) })
	}
	return m, err
}
