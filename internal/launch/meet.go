package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/rendezvous"
	"github.com/muster/muster/internal/leader"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// quietTime is how long an agent looks for its leader before it says so.
const quietTime = 3 * time.Second

// Meeting is a way for agents to learn their leader's addresses and their secret. A rendezvous.Point is one.
type Meeting interface {
	Announce(ctx context.Context, addrs []string) (rendezvous.Contact, error)
	Find(ctx context.Context) (rendezvous.Contact, error)
	String() string // what Find waits for
	Files() []string
	Close()
}

// knownAddress is the meeting of agents that were all told where the leader listens.
type knownAddress struct {
	addr   string
	secret []byte
}

func (k knownAddress) Announce(ctx context.Context, _ []string) (rendezvous.Contact, error) {
	return k.Find(ctx)
}

func (k knownAddress) Find(context.Context) (contact rendezvous.Contact, err error) {
	contact = rendezvous.Contact{Addrs: []string{k.addr}, Secret: k.secret}
	if k.secret == nil {
		if contact.Secret, err = state.Key(); err != nil {
			err = fmt.Errorf("the agents need a secret: set %s to the same value for all (%w)", proto.EnvSecret, err)
		}
	}
	return contact, err
}

func (k knownAddress) String() string { return "the leader at " + k.addr }
func (knownAddress) Files() []string  { return nil }
func (knownAddress) Close()           {}

// membership is an agent's admission to a job.
type membership struct {
	link    wire.Link
	welcome proto.Welcome
	leader  *leader.Leader // if it runs in this process
	addrs   []string       // at which it then listens
	secret  []byte
	release func() // may be nil
}

func (m membership) close() {
	if m.link != nil {
		m.link.Close()
	}
	if m.leader != nil {
		m.leader.Wait()
	}
	if m.release != nil {
		m.release()
	}
}

func (l *launcher) meet(ctx context.Context) (membership, error) {
	var reason atomic.Pointer[string] // why there is no leader yet
	reason.Store(new(l.place.meeting.String()))
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, l.Spec.StartTimeout)
	defer cancel()
	said := make(chan struct{})
	notice := time.AfterFunc(quietTime, func() { defer close(said); l.console.Say("waiting for " + *reason.Load()) })
	defer func() {
		if !notice.Stop() { // a verdict is the last that is printed
			<-said
		}
	}()

	m, err := l.leadOrFollow(ctx, &reason)
	if err != nil && ctx.Err() != nil {
		err = timeoutError{fmt.Errorf("gave up after %s of waiting for %s", job.Span(time.Since(began)), *reason.Load())}
	}
	return m, err
}

// leadOrFollow tries again for as long as that may help.
func (l *launcher) leadOrFollow(ctx context.Context, reason *atomic.Pointer[string]) (membership, error) {
	if l.Spec.Nodes == 1 {
		return l.lead(ctx, nil)
	}
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		if m, joined := l.joinSuccessor(ctx); joined {
			return m, nil
		}
		if index := l.place.node.Index; index == 0 || index == job.AnyNode && isOwn(ctx, l.Spec.Leader) {
			listener, err := l.listen()
			if err == nil {
				l.place.node.Index = 0
				return l.lead(ctx, listener)
			}
			if index == 0 || !errors.Is(err, syscall.EADDRINUSE) {
				return membership{}, err
			}
		}
		m, err := l.follow(ctx)
		again, passing := errors.AsType[notYet](err)
		if !passing || ctx.Err() != nil {
			return m, err
		}
		reason.Store(new(again.Error()))
		select {
		case <-time.After(pause/2 + mathrand.N(pause/2)):
		case <-ctx.Done():
			return m, ctx.Err()
		}
	}
}

// lead starts the leader, which has no listener if there are no other agents.
func (l *launcher) lead(ctx context.Context, listener net.Listener) (m membership, err error) {
	id := make([]byte, 4)
	rand.Read(id)
	l.jobID = hex.EncodeToString(id)
	if listener == nil {
		return l.startLeader(nil, nil, nil, nil)
	}
	addrs := addressesOf(listener)
	contact, err := l.place.meeting.Announce(ctx, addrs)
	if err != nil {
		listener.Close()
		return m, err
	}
	return l.startLeader(listener, addrs, contact.Secret, nil)
}

func (l *launcher) startLeader(listener net.Listener, addrs []string, secret []byte, succeeds *leader.Predecessor) (m membership, err error) {
	m.addrs, m.secret = addrs, secret
	m.leader, m.link = leader.Start(leader.Config{
		Spec: l.Spec, Job: l.jobID, Host: l.place.node.Host, Listener: listener, Log: l.log, Succeeds: succeeds,
		Secret: func(role wire.Role) ([]byte, error) {
			if role == wire.AsUser {
				return state.Key()
			}
			return secret, nil
		},
	})
	m.welcome, err = l.introduce(m.link)
	return m, err
}

// notYet is what a follower still waits for.
type notYet struct {
	error
	cause error
}

func (n notYet) Unwrap() error { return n.cause }

// follow makes one try to find the leader and join it.
func (l *launcher) follow(ctx context.Context) (m membership, _ error) {
	contact, err := l.place.meeting.Find(ctx)
	if err = cmp.Or(err, l.listenAsCandidate()); err != nil {
		return m, err
	}
	return l.join(ctx, contact)
}

// join makes one try to join the leader at an address.
func (l *launcher) join(ctx context.Context, contact rendezvous.Contact) (m membership, _ error) {
	m.secret = contact.Secret
	conn, err := wire.Dial(ctx, shortcut(contact.Addrs), contact.Secret, wire.AsAgent)
	if err == nil {
		// The leader may have admitted us already, and would take a hang-up for a lost node. So it gets a moment.
		answered := make(chan struct{})
		defer context.AfterFunc(ctx, func() {
			select {
			case <-answered:
			case <-time.After(time.Second):
				conn.Abort(ctx.Err())
			}
		})()
		m.welcome, err = l.introduce(conn)
		close(answered)
		if err == nil {
			conn.SendHeartbeats(m.welcome.NodeTimeout)
			conn.Watch(m.welcome.NodeTimeout)
			m.link = conn
			return m, nil
		}
		conn.Abort(err)
	}
	if to, isMoved := errors.AsType[moved](err); isMoved && !slices.Equal(to.Addrs, contact.Addrs) {
		contact.Addrs = to.Addrs
		return l.join(ctx, contact)
	}
	if refusal, ok := errors.AsType[refusal](err); ok && !refusal.Retry {
		return m, usageError{err}
	}
	where := "the leader at " + contact.Addrs[0]
	// An address that was looked up may just be stale.
	if _, given := l.place.meeting.(knownAddress); given && errors.Is(err, wire.ErrWrongSecret) {
		return m, fmt.Errorf("%s has another secret: set %s to the same value for all agents", where, proto.EnvSecret)
	}
	return m, notYet{fmt.Errorf("%s (%s)", where, wire.Why(err)), err}
}

type refusal proto.Refused

func (r refusal) Error() string { return r.Why }

func (l *launcher) introduce(link wire.Link) (proto.Welcome, error) {
	join := proto.Join{
		Version: wire.Version, Node: l.place.node, Launch: l.Spec.Launch,
		Mode: l.Spec.Mode, Nodes: l.Spec.Nodes, Ranks: l.Spec.Ranks(), Roles: l.Spec.Shape(), PerNode: l.Spec.PerNode, Spares: l.Spec.Spares,
		Held: l.held, Port: l.candidatePort(), Follows: l.follows,
		EngineMPI: l.place.engineMPI, Speaks: l.place.speaks,
		Report: l.Spec.Report != "" && l.place.speaks || l.place.node.Index == 0 && l.inHistory(),
	}
	if l.Spec.Nodes > 1 {
		join.Addrs, join.OOMGroup = host.Addresses(), host.OOMGroup()
	}
	link.Send(wire.Frame{Message: join})
	f, err := link.Receive()
	switch m := f.Message.(type) {
	case proto.Welcome:
		return m, nil
	case proto.Refused:
		err = refusal(m)
	case proto.Moved:
		err = moved(m)
	case nil:
	default:
		err = fmt.Errorf("it answered with %T", m)
	}
	return proto.Welcome{}, err
}
