package launch

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/rendezvous"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// A late agent is given the first leader's address, while the job may have moved to a successor. That one leaves its
// address in the state folder. As the folder may not be shared, it also calls the old address, where an agent may come
// in place of the lost leader.

// announceInterval is well within the time for which a new job waits for its agents before it uses spares.
const announceInterval = 500 * time.Millisecond

type moved proto.Moved

func (moved) Error() string { return "its job has moved" }

// successorName is that under which a successor leaves its address.
func (l *launcher) successorName() string { return "successor " + l.Spec.Launch + " " + l.Spec.Leader }

// joinSuccessor joins the leader whose address is in the state folder, if there is one.
func (l *launcher) joinSuccessor(ctx context.Context) (m membership, joined bool) {
	given, isGiven := l.place.meeting.(knownAddress)
	if !isGiven || !l.Spec.FailsOver() {
		return m, false
	}
	addrs := state.FindLeader(l.successorName())
	contact, err := given.Find(ctx)
	if len(addrs) == 0 || err != nil || l.listenAsCandidate() != nil {
		return m, false
	}
	ctx, cancel := context.WithTimeout(ctx, quietTime) // the address may be left from a job that was killed
	defer cancel()
	contact.Addrs = addrs
	index := l.place.node.Index
	l.place.node.Index = job.AnyFollower
	m, err = l.join(ctx, contact)
	l.place.node.Index = index
	return m, err == nil
}

// announceMove calls the first leader's address until ctx ends.
func (l *launcher) announceMove(ctx context.Context, addrs []string, secret []byte) {
	given, isGiven := l.place.meeting.(knownAddress)
	for isGiven && ctx.Err() == nil {
		try, cancel := context.WithTimeout(ctx, quietTime)
		if conn, err := wire.Dial(try, []string{given.addr}, secret, wire.AsAgent); err == nil {
			conn.Send(wire.Frame{Message: proto.Moved{Launch: l.Spec.Launch, Addrs: addrs}})
			conn.Close()
		}
		cancel()
		select {
		case <-time.After(announceInterval):
		case <-ctx.Done():
		}
	}
}

// rejoin leaves a job that had not begun for the one that this agent was started to rejoin.
func (l *launcher) rejoin(ctx context.Context, last membership, addrs []string) (membership, error) {
	l.history.End(job.Verdict{Lines: []string{"its agents joined a job that was running"}}, false)
	l.history = nil
	if last.leader != nil {
		l.forwardJoins(addrs, last.secret)
	}
	if err := l.listenAsCandidate(); err != nil {
		return membership{}, err
	}
	m, err := l.followCandidate(ctx, rendezvous.Contact{Addrs: addrs, Secret: last.secret})
	if err != nil { // which is no verdict of the job's
		err = verdictError(job.Verdict{ExitCode: job.ExitInternal, Reason: job.ReasonNodeLost, Lines: []string{"cannot rejoin the job: " + err.Error()}})
	}
	return m, err
}

// forwardJoins listens at the first leader's address, and tells the agents that come there of the latest.
func (l *launcher) forwardJoins(addrs []string, secret []byte) {
	var err error
	if l.forwarder, err = l.listen(); err != nil {
		l.console.Say("later agents may not find the job: " + err.Error())
		return
	}
	var latest atomic.Pointer[proto.Moved]
	latest.Store(&proto.Moved{Launch: l.Spec.Launch, Addrs: addrs})
	agentsOnly := func(role wire.Role) ([]byte, error) {
		if role != wire.AsAgent {
			return nil, errors.New("no leader is here")
		}
		return secret, nil
	}
	go wire.Accept(l.forwarder, agentsOnly, func(conn *wire.Conn, _ wire.Role) {
		defer conn.Close()
		defer time.AfterFunc(quietTime, conn.Close).Stop()
		first, _ := conn.Receive()
		first.Body.Release()
		switch m := first.Message.(type) {
		case proto.Moved:
			if m.Launch == l.Spec.Launch && len(m.Addrs) > 0 {
				latest.Store(&m)
			}
		case proto.Join:
			conn.Send(wire.Frame{Message: *latest.Load()})
		}
	})
}
