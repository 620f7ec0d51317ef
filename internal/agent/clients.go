package agent

import (
	"context"
	"net"
	"os"
	"sync/atomic"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/store/acl"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// maxQuestions of one client may be unanswered; its next is not read until one is. It is above what the leader lets
// wait, so one always will be.
const maxQuestions = 2 * proto.MaxWaits

// peer is a client of this agent.
type peer struct {
	number uint32
	link   wire.Link
	pid    int // 0 unless it came through the socket
	hello  atomic.Pointer[proto.Hello]
	dumps  chan []byte
	asked  chan struct{} // holds one for each unanswered question
}

func (a *Agent) accept() {
	for {
		conn, err := wire.NextConn(a.listener)
		if err != nil {
			return
		}
		// The socket's folder keeps others out already, but not root, nor a descriptor that was passed on.
		uid, pid, err := proc.Peer(conn.(*net.UnixConn))
		if err != nil || uid != os.Geteuid() {
			conn.Close()
			continue
		}
		full, link := acl.CheckDescriptors(conn), wire.NewConn(conn)
		if full != nil {
			link.Send(wire.Frame{Message: proto.Refuse(full)})
			link.Close()
			continue
		}
		link.LimitAsClient(proto.HangUp)
		go a.serveClient(link, pid, nil)
	}
}

func (a *Agent) register(link wire.Link, pid int) *peer {
	a.lastClient++
	p := &peer{number: a.lastClient, link: link, pid: pid, dumps: make(chan []byte, 1), asked: make(chan struct{}, maxQuestions)}
	a.clients[p.number] = p
	return p
}

// serveClient runs a client's link. left, if set, is called when that has ended.
func (a *Agent) serveClient(link wire.Link, pid int, left func()) {
	var p *peer
	if !a.loop.Call(func() {
		if !a.orphaned {
			p = a.register(link, pid)
		}
	}) || p == nil {
		link.Close()
		return
	}
	first, err := link.Receive()
	if err != nil {
		first = wire.Frame{Message: proto.Detach{}}
	}
	a.relayClient(link, p, first, left)
}

// relayClient passes a client's frames to the leader, without troubling the loop unless they are a worker's.
func (a *Agent) relayClient(link wire.Link, p *peer, first wire.Frame, left func()) {
	hello, greets := first.Message.(proto.Hello)
	if greets && link == a.Owner && a.Spec.Mode == job.Join {
		hello.Rank = a.Node
		first.Message = hello
	}
	if greets {
		p.hello.Store(&hello)
	}
	var worker *rank
	forward := func(f wire.Frame) {
		defer f.Body.Release()
		switch m := f.Message.(type) {
		case proto.Enlist:
			if a.loop.Call(func() { worker = a.ranks.enlist(hello, p) }) && worker != nil {
				worker.dumper.Store(newDumper(p.pid, m, f.Body))
			}
			f.Body = nil
		case proto.Dump:
			if dump, err := f.Body.Read(); err == nil && len(p.dumps) == 0 {
				p.dumps <- dump
			}
			return
		case proto.Result:
			if worker == nil {
				return
			}
			worker.flushOutput() // what a task printed comes before its result
			defer a.loop.Post(worker.taskDone)
		case proto.StoreRequest, proto.Locate, proto.Watch, proto.Inspect: // a small question may have a large answer
			select {
			case p.asked <- struct{}{}:
			case <-a.loop.Done():
			}
		}
		f.Client = p.number
		a.Leader.Send(f)
		a.Leader.Throttle()
	}
	forward(first)
	wire.Serve(link, forward)
	link.Close()
	a.Leader.Send(wire.Frame{Message: proto.Detach{}, Client: p.number})
	if left != nil {
		left()
	}
	if worker != nil {
		worker.dumper.Swap(nil).close()
	}
	a.loop.Post(func() {
		if delete(a.clients, p.number); worker != nil {
			worker.hungUp()
		}
	})
}

func (a *Agent) toClient(f wire.Frame) {
	p := a.clients[f.Client]
	if p == nil {
		return
	}
	switch m := f.Message.(type) {
	case proto.Detach:
		p.link.Close()
		return
	case proto.Place:
		m.Socket = a.socket
		f.Message = m
	case proto.OK, proto.Error, proto.Sum, proto.Peers, status.Status, wire.TooLarge:
		select {
		case <-p.asked:
		default:
		}
	}
	f.Client = 0
	p.link.Send(f)
}

// session makes the agent a client of its own, in a rank's name or as job.Nobody. It does not wait for the leader.
func (a *Agent) session(rank, attempt int) *client.Session {
	ours, theirs := wire.Pipe()
	go a.serveClient(theirs, 0, nil)
	s := client.New(ours)
	s.Send(wire.Frame{Message: proto.Hello{Version: wire.Version, Rank: rank, Attempt: attempt}, Call: s.Expect(func(wire.Frame) bool { return true })})
	return s
}

// call makes a request in the agent's own name.
func (a *Agent) call(request any, body *wire.Blob) error {
	_, err := a.self().Call(context.Background(), request, body)
	return err
}
