package agent

import (
	"context"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/acl"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// maxQuestions of one client may be unanswered; its next is not read until one is. It is above what the leader lets
// wait, so one always will be.
const maxQuestions = 2 * proto.MaxWaits

// localClient is a client of this agent.
type localClient struct {
	number uint32
	link   wire.Link
	pid    int // 0 unless it came through the socket
	hello  atomic.Pointer[proto.Hello]
	dumps  chan []byte
	asked  chan struct{} // holds one for each unanswered question
}

// clients are not the loop's, as their frames pass on their own goroutines.
type clients struct {
	mu       sync.Mutex
	byNumber map[uint32]*localClient
	last     uint32
	closed   bool
}

// add returns nil once the set is closed.
func (s *clients) add(link wire.Link, pid int) *localClient {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	if s.byNumber == nil {
		s.byNumber = map[uint32]*localClient{}
	}
	s.last++
	c := &localClient{number: s.last, link: link, pid: pid, dumps: make(chan []byte, 1), asked: make(chan struct{}, maxQuestions)}
	s.byNumber[c.number] = c
	return c
}

func (s *clients) get(number uint32) *localClient {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byNumber[number]
}

func (s *clients) remove(c *localClient) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.byNumber, c.number)
}

func (s *clients) all() []*localClient {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.byNumber))
}

// close admits no more, and returns those that are there.
func (s *clients) close() []*localClient {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	return s.all()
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
		go a.serveClient(link, pid)
	}
}

// serveClient runs a client's link to its end, after any frames that are sent in its name. Only a worker's frames
// trouble the loop.
func (a *Agent) serveClient(link wire.Link, pid int, first ...wire.Frame) {
	defer link.Close()
	c := a.clients.add(link, pid)
	if c == nil {
		return
	}
	var worker *member
	var inPdb, overlaps bool // the latter from the first task that does
	forward := func(f wire.Frame) {
		defer f.Body.Release()
		switch m := f.Message.(type) {
		case proto.Hello:
			if link == a.Owner && a.Spec.Gang().Kind == job.External {
				m.Rank = a.Node
				f.Message = m
			}
			c.hello.CompareAndSwap(nil, &m)
		case proto.Enlist:
			if worker == nil && a.loop.Call(func() { worker = a.enlist(c) }) && worker != nil {
				worker.dumper.Store(newDumper(c.pid, m, f.Body))
			}
			f.Body = nil
		case proto.Dump:
			if dump, err := f.Body.Read(); err == nil && len(c.dumps) == 0 {
				c.dumps <- dump
			}
			return
		case proto.Prompt:
			inPdb = true
			var rank *member
			if m.Input && a.loop.Call(func() { rank = a.memberOf(c) }) && rank != nil {
				rank.flushOutput() // what it printed comes before the prompt
			}
		case proto.Result:
			if worker == nil {
				return
			}
			if overlaps { // either way, what a task printed comes before its result
				worker.flushBeside()
			} else {
				worker.flushOutput()
			}
			number := f.Call
			defer a.loop.Post(func() { worker.taskDone(number) })
		case proto.Overlap:
			if worker == nil {
				return
			}
			overlaps = true
			number := f.Call
			defer a.loop.Post(func() { worker.overlap(number) })
		case proto.Redirect:
			a.redirectFor(c, m.Driver)
			link.Send(wire.Frame{Message: proto.OK{}, Call: f.Call})
			return
		case proto.StoreRequest, proto.Locate, proto.Watch, proto.Inspect: // a small question may have a large answer
			select {
			case c.asked <- struct{}{}:
			case <-a.loop.Done():
			}
		}
		f.Client = c.number
		a.proxy.FromClient(f)
		a.Leader.Throttle()
	}
	for _, f := range first {
		forward(f)
	}
	wire.Serve(link, forward)
	a.proxy.FromClient(wire.Frame{Message: proto.Detach{}, Client: c.number})
	if inPdb { // its debugger waits for this news
		a.proxy.Flush()
	}
	a.clients.remove(c)
	if worker != nil {
		worker.dumper.Swap(nil).close()
		a.loop.Post(worker.hungUp)
	}
}

// toClient may be called from any goroutine.
func (a *Agent) toClient(f wire.Frame) {
	c := a.clients.get(f.Client)
	if c == nil {
		return
	}
	switch m := f.Message.(type) {
	case proto.Detach:
		c.link.Close()
		return
	case proto.Place:
		m.Socket = a.socket
		f.Message = m
	}
	if proto.IsReply(f.Message) {
		select {
		case <-c.asked:
		default:
		}
	}
	f.Client = 0
	c.link.Send(f)
}

// session makes the agent a client of its own, in a rank's name or as job.Nobody. It does not wait for the leader.
func (a *Agent) session(as job.Process) *client.Session {
	ours, theirs := wire.Pipe()
	go a.serveClient(theirs, 0)
	s := client.New(ours)
	s.Send(wire.Frame{Message: proto.HelloAs(as), Call: s.Expect(func(wire.Frame) bool { return true })})
	return s
}

// call makes a request in the agent's own name.
func (a *Agent) call(request any, body *wire.Blob) error {
	_, err := a.self().Call(context.Background(), request, body)
	return err
}
