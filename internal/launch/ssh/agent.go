package ssh

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/rendezvous"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// window is how many pieces of output may be unacknowledged.
const window = 16

// stdio is a process's stdin and stdout as one stream.
type stdio struct {
	io.ReadCloser
	out io.WriteCloser
}

func (s stdio) Write(p []byte) (int, error) { return s.out.Write(p) }

func (s stdio) Close() error {
	s.out.Close()
	return s.ReadCloser.Close()
}

// interruptible returns a file whose Close ends a Read or Write that is under way.
func interruptible(fd int) *os.File {
	syscall.SetNonblock(fd, true)
	return os.NewFile(uintptr(fd), "link to the launcher")
}

// uplink is an agent's end of the link to its launcher. It is the agent's launch.Meeting too.
type uplink struct {
	conn    *wire.Conn
	secret  []byte
	leader  []string
	known   chan struct{} // closed when leader is set
	credits chan struct{}
	inputs  chan []byte
	signals chan job.Signalled
	orders  chan job.Event
	gone    chan struct{}

	missed    atomic.Int32 // leases missed in a row
	suspended atomic.Bool  // Ctrl-Z has stopped the launcher, so no lease is due
}

// Agent runs an agent on the orders that come on stdin, and returns its exit status. With greet, stdout passes
// through a login shell.
func Agent(greet bool) int {
	if greet {
		os.Stdout.WriteString("\n" + greeting)
	}
	u := &uplink{
		conn: wire.NewConn(stdio{interruptible(syscall.Stdin), interruptible(syscall.Stdout)}), known: make(chan struct{}), gone: make(chan struct{}),
		credits: make(chan struct{}, window), inputs: make(chan []byte, 1), signals: make(chan job.Signalled, 16),
		orders: make(chan job.Event, 3),
	}
	defer func() {
		u.conn.Close()
		select {
		case <-u.conn.Done():
		case <-time.After(time.Second):
		}
	}()
	conclude := func(id string, v job.Verdict, _ *output.Console) { u.conn.Send(wire.Frame{Message: concluded{id, v}}) }
	b, err := u.takeBrief()
	if err != nil {
		conclude("", job.Failure(job.ExitInternal, err), nil)
		return job.ExitInternal
	}
	u.conn.SendHeartbeats(b.Spec.NodeTimeout)
	go u.listen(b.Spec.NodeRank)
	go u.watchLease(b.Spec.NodeTimeout)
	go func() {
		for s := range launch.Signals() {
			u.signals <- s
		}
	}()
	inputPipe := sync.OnceValues(u.inputPipe)
	stdin := func() (*os.File, error) {
		pipe, err := inputPipe()
		if err != nil {
			return nil, err
		}
		return proc.Dup(pipe)
	}
	v := launch.Run(context.Background(), launch.Options{
		Spec: b.Spec, Meeting: u, Traits: b.Traits, Stdin: stdin, Signals: u.signals, Orders: u.orders, Conclude: conclude,
		Stdout: outputWriter{u, proto.Output{}}, Stderr: outputWriter{u, proto.Output{Stderr: true}},
	})
	<-u.gone // the launcher hangs up when it has taken all
	return v.ExitCode
}

func (u *uplink) takeBrief() (b brief, err error) {
	// No lease is watched yet, and a launcher that has died since it logged in leaves ssh open for hours.
	timeout := job.NewSpec(job.Run).NodeTimeout
	timer := time.AfterFunc(timeout, func() { u.conn.Abort(fmt.Errorf("the muster that started it was silent for %s", timeout)) })
	f, err := u.conn.Receive()
	timer.Stop()
	if err != nil {
		return b, err
	}
	host, _ := os.Hostname()
	b, _ = f.Message.(brief)
	if b.Version != wire.Version {
		return b, fmt.Errorf("muster on %s speaks version %d of its protocol, and the one that started it version %d", host, wire.Version, b.Version)
	}
	for _, variable := range b.Setting.Env {
		key, value, _ := strings.Cut(variable, "=")
		// The login may be another user's, and a scheduler makes a job's TMPDIR on the first host only.
		if (key == "HOME" || key == "TMPDIR") && unix.Access(value, unix.W_OK) != nil {
			continue
		}
		os.Setenv(key, value)
	}
	if err := os.Chdir(b.Setting.Dir); err != nil {
		return b, fmt.Errorf("the working folder is missing on %s: %w", host, err)
	}
	u.secret, err = f.Body.Read()
	return b, err
}

func (u *uplink) listen(node int) {
	err := wire.Serve(u.conn, func(f wire.Frame) {
		switch m := f.Message.(type) {
		case leaderAt:
			u.leader = m.Addrs
			close(u.known)
		case proto.OK:
			<-u.credits
		case input:
			data, _ := f.Body.Read()
			u.inputs <- data
		case lease:
			u.missed.Store(0)
		case job.Signalled:
			u.suspended.Store(m.Signal == syscall.SIGSTOP)
			u.signals <- m
		case job.Failed:
			u.orders <- m
		}
	})
	close(u.gone)
	host, _ := os.Hostname()
	u.orders <- job.Failed{ExitCode: job.ExitInternal, Reason: job.ReasonNodeLost, Message: fmt.Sprintf(
		"node %d (%s) lost the muster that started it: %s", node, host, wire.Why(err))}
	u.orders <- job.Signalled{Signal: syscall.SIGHUP, Again: true} // nobody would read what a graceful end prints
}

// watchLease hangs up on a launcher that is silent: ssh takes a quarter of an hour to notice a dead host.
func (u *uplink) watchLease(timeout time.Duration) {
	for range time.Tick(timeout / renewals) {
		if u.suspended.Load() {
			u.missed.Store(0)
		} else if u.missed.Add(1) > renewals {
			u.conn.Abort(fmt.Errorf("silent for %s", timeout))
			return
		}
	}
}

func (u *uplink) Announce(_ context.Context, addrs []string) (rendezvous.Contact, error) {
	u.conn.Send(wire.Frame{Message: leaderAt{addrs}})
	return rendezvous.Contact{Addrs: addrs, Secret: u.secret}, nil
}

func (u *uplink) Find(ctx context.Context) (rendezvous.Contact, error) {
	select {
	case <-u.known:
		return rendezvous.Contact{Addrs: u.leader, Secret: u.secret}, nil
	case <-ctx.Done():
		return rendezvous.Contact{}, ctx.Err()
	}
}

func (*uplink) String() string  { return "the first host's agent to start" }
func (*uplink) Files() []string { return nil }
func (*uplink) Close()          {}

// inputPipe is fed from the user's stdin, and made when a child first needs it. We keep its reading end, so that
// what one attempt leaves unread is there for the next.
func (u *uplink) inputPipe() (*os.File, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	go func() {
		defer writer.Close()
		for {
			u.conn.Send(wire.Frame{Message: wantInput{}})
			data := <-u.inputs
			if len(data) == 0 {
				return
			}
			writer.Write(data)
		}
	}()
	return reader, syscall.SetNonblock(int(reader.Fd()), false)
}

type outputWriter struct {
	*uplink
	header proto.Output
}

func (w outputWriter) Write(text []byte) (int, error) {
	select {
	case w.credits <- struct{}{}:
		w.conn.Send(wire.Frame{Message: w.header, Body: wire.Bytes(bytes.Clone(text))})
	case <-w.gone:
	}
	return len(text), nil
}
