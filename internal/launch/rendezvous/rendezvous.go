// Package rendezvous tells the agents of one launch where their leader listens and which secret they share, when no
// flag does: through the engine's PMI-1 server if that is free to use, else through the state folder. Where the
// user gave a secret and the engine names the leader's host, ports that follow from the launch's name stand in
// for a shared folder.
package rendezvous

import (
	"context"
	"errors"
	"fmt"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/engine"
)

// A Contact is what an agent needs to join its leader.
type Contact struct {
	Addrs  []string // ip:port, every address of the leader
	Secret []byte
}

// A method carries a Contact from the leader to the other agents.
type method interface {
	announce(ctx context.Context, addrs []string) (Contact, error)
	find(ctx context.Context) (Contact, error)
	fmt.Stringer
}

// A Point is one agent's end of a rendezvous. Only String may be called during another call.
type Point struct{ via method }

// Open chooses a method, without waiting for any other agent. The secret is the user's, or nil.
//
// A PMI connection that cannot be shared is left to the ranks while p.MPI is set. A caller that keeps the engine's MPI
// world from them may clear p.MPI, on all agents alike, and then needs no shared folder.
func Open(p engine.Placement, secret []byte, ports job.PortRange) (*Point, error) {
	if len(secret) == 0 {
		secret = nil
	}
	var via method
	var err error
	switch {
	case p.PMIFD >= 0 && (p.SharesPMI() || !p.MPI):
		via, err = openPMI(p, secret)
	case p.Job != "":
		via, err = openFolder(p, secret, ports)
	default:
		err = errors.New("nothing tells the agents where their leader is: " + byHand(secret))
	}
	if err != nil {
		return nil, err
	}
	return &Point{via}, nil
}

// byHand names the settings that replace a rendezvous.
func byHand(secret []byte) string {
	if secret != nil {
		return "give --leader HOST:PORT"
	}
	return "give --leader HOST:PORT and, unless the machines share a home folder, set MUSTER_SECRET"
}

// Announce publishes the leader's addresses. Agent 0 calls it once; through PMI it waits for the others' Find.
func (p *Point) Announce(ctx context.Context, addrs []string) (Contact, error) {
	if len(addrs) == 0 {
		return Contact{}, errors.New("the leader has no address to announce")
	}
	return p.via.announce(ctx, addrs)
}

// Find waits for the leader's announcement. What it returns may be left from an earlier launch of the same name,
// so call it again whenever dialling fails.
func (p *Point) Find(ctx context.Context) (Contact, error) { return p.via.find(ctx) }

// String completes "waiting for".
func (p *Point) String() string { return p.via.String() }

// Ports returns those at which the others will look for the leader, which should take one of them if it can.
func (p *Point) Ports() []int {
	if f, ok := p.via.(*folder); ok {
		return f.ports
	}
	return nil
}

// Files returns what Announce wrote, for the caller to remove when the job ends.
func (p *Point) Files() []string {
	if f, ok := p.via.(*folder); ok && f.posted != "" {
		return []string{f.posted}
	}
	return nil
}

// Close finalizes with the engine's PMI server, which otherwise treats this agent's exit as a
// crash and kills the others. Call it after the ranks have ended, as they may share that connection. It takes a
// second at most.
func (p *Point) Close() {
	if s, ok := p.via.(*pmiServer); ok {
		s.finalize()
	}
}
