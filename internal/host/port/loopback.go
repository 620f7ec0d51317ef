package port

import (
	"net"
	"sync"

	"github.com/muster/muster/internal/job"
)

// OnBothLoopbacks makes a listener at 127.0.0.1 take the same port of ::1 too, or the other way round, where it can.
// A client may say either, and "localhost" may mean either.
func OnBothLoopbacks(l net.Listener) net.Listener {
	other, found := map[string]string{"127.0.0.1": "::1", "::1": "127.0.0.1"}[l.Addr().(*net.TCPAddr).IP.String()]
	if !found {
		return l
	}
	second, err := Listen(other, Of(l), job.PortRange{})
	if err != nil {
		return l
	}
	p := &pair{Listener: l, second: second, accepted: make(chan accepted), closed: make(chan struct{})}
	go p.feed(l)
	go p.feed(second)
	return p
}

// pair accepts from two listeners, and has the address of the first.
type pair struct {
	net.Listener
	second   net.Listener
	accepted chan accepted
	closed   chan struct{}
	once     sync.Once
}

type accepted struct {
	conn net.Conn
	err  error
}

// feed goes on after an error, which may pass. Its caller sets the pace.
func (p *pair) feed(from net.Listener) {
	for {
		conn, err := from.Accept()
		select {
		case p.accepted <- accepted{conn, err}:
		case <-p.closed:
			if err == nil {
				conn.Close()
			}
			return
		}
	}
}

func (p *pair) Accept() (net.Conn, error) {
	select {
	case next := <-p.accepted:
		return next.conn, next.err
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func (p *pair) Close() error {
	p.once.Do(func() { close(p.closed) })
	p.second.Close()
	return p.Listener.Close()
}
