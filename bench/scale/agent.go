package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"github.com/muster/muster/internal/agent/proxy"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

func key(rank int) string   { return "address/" + strconv.Itoa(rank) }
func value(rank int) string { return fmt.Sprintf("%200d", rank) } // about the size of gloo's

// peer is the rank whose key a rank reads.
func peer(rank, size int) int { return (rank + perNode) % size }

func check(rank int, got []byte) error {
	if string(got) != value(rank) {
		return fmt.Errorf("the key of rank %d holds %q", rank, got)
	}
	return nil
}

// realRank is a rank under the leader's own agent.
func realRank(ctx context.Context) error {
	session, place, err := client.Enclosing(ctx)
	if err != nil {
		return err
	}
	store, other := client.Store{Session: session}, peer(place.Rank, place.Size)
	if err := store.Set(ctx, key(place.Rank), []byte(value(place.Rank))); err != nil {
		return err
	}
	got, err := store.Get(ctx, key(other))
	return errors.Join(err, check(other, got), store.Barrier(ctx))
}

// agent has a real one's proxy, and plays ranks that do what realRank does.
type agent struct {
	index, nodes int
	beforeHangUp func()

	conn     *wire.Conn
	proxy    *proxy.Proxy
	replies  []wire.Frame // that the proxy has for the ranks
	view     job.LocalView
	launched time.Time
	ended    int // ranks
}

// A rank's requests, each sent when the one before has its reply.
const (
	hello = iota + 1
	set
	get
	barrier
)

func (a *agent) run(ctx context.Context, address string, dialer wire.Dialer) (err error) {
	if err := a.join(ctx, address, dialer); err != nil {
		return err
	}
	defer a.conn.Close()
	a.proxy = proxy.New(a.conn.Send, func(f wire.Frame) { a.replies = append(a.replies, f) })
	for {
		for ; len(a.replies) > 0; a.replies = a.replies[1:] {
			if err := a.advance(a.replies[0]); err != nil {
				return err
			}
		}
		f, err := a.conn.Receive()
		if err != nil {
			return err
		}
		if a.proxy.FromLeader(f) {
			continue
		}
		switch m := f.Message.(type) {
		case job.LocalView:
			a.view, a.launched = m, time.Now()
			a.proxy.SetView(m, false)
			for local := range m.Count {
				request := proto.Hello{Version: wire.Version, Rank: m.First + local}
				a.proxy.FromClient(wire.Frame{Message: request, Call: hello, Client: uint32(local + 1)})
			}
		case job.Clear:
			a.conn.Send(wire.Frame{Message: job.Cleared{Role: m.Role, Node: a.index}})
		case job.End:
			if m.Verdict.ExitCode != 0 || a.ended != perNode {
				return fmt.Errorf("the job ended early: %q", m.Verdict.Lines)
			}
			if a.beforeHangUp != nil {
				a.beforeHangUp()
			}
			return nil
		}
	}
}

// joining bounds the agents that are at their handshakes. Unlike real ones they share their CPUs, so with all of them
// at once each would be slow enough to time out.
var joining = make(chan struct{}, 256)

// join tries again, as a real agent does, since the leader's backlog may be full.
func (a *agent) join(ctx context.Context, address string, dialer wire.Dialer) (err error) {
	joining <- struct{}{}
	defer func() { <-joining }()
	addr := netip.AddrFrom4([4]byte{127, 1, byte(a.index >> 8), byte(a.index)})
	join := proto.Join{
		Version: wire.Version, Mode: job.Run, Nodes: a.nodes, PerNode: strconv.Itoa(perNode), Addrs: []netip.Addr{addr},
		Node: job.Node{Index: a.index, Host: "n" + strconv.Itoa(a.index), HostID: addr.String(), PerNode: perNode},
	}
	for pause := 10 * time.Millisecond; ctx.Err() == nil; pause = min(2*pause, time.Second) {
		if a.conn, err = dialer.Dial(ctx, []string{address}); err == nil {
			a.conn.Send(wire.Frame{Message: join})
			f, _ := a.conn.Receive()
			switch m := f.Message.(type) {
			case proto.Welcome:
				a.conn.SendHeartbeats(m.NodeTimeout)
				a.conn.Watch(m.NodeTimeout)
				return nil
			case proto.Refused:
				return errors.New(m.Why)
			}
		}
		time.Sleep(pause)
	}
	return ctx.Err()
}

// advance takes the reply to a rank's request, and sends its next.
func (a *agent) advance(reply wire.Frame) error {
	if failure, failed := reply.Message.(proto.Error); failed {
		return failure
	}
	rank := a.view.First + int(reply.Client) - 1
	other := peer(rank, a.view.Size)
	next := wire.Frame{Call: reply.Call + 1, Client: reply.Client}
	switch reply.Call {
	case hello:
		next.Message, next.Body = proto.Set{Key: []byte(key(rank))}, wire.Bytes([]byte(value(rank)))
	case set:
		next.Message = proto.Get{Key: []byte(key(other))}
	case get:
		got, _ := reply.Body.Read()
		if err := check(other, got); err != nil {
			return err
		}
		next.Message = proto.Barrier{}
	case barrier:
		a.proxy.FromClient(wire.Frame{Message: proto.Detach{}, Client: reply.Client})
		a.conn.Send(wire.Frame{Message: job.Exited{Exit: job.Exit{Process: a.view.Process(rank), PID: rank, Ran: time.Since(a.launched)}}})
		a.ended++
		return nil
	}
	a.proxy.FromClient(next)
	return nil
}
