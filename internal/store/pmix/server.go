package pmix

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store"
)

// docs/limits.md lists these.
const (
	maxGreeting   = 4 << 10
	maxMessage    = store.MaxValueSize
	maxUnanswered = 1024 // requests of one client
)

// A frame's header is the client's number, a tag, the length of the body, and padding.
const headerSize = 16

type status int32

const (
	success        status = 0
	failure        status = -1
	timedOut       status = -24
	unreachable    status = -25
	notFound       status = -46
	notSupported   status = -47
	duplicate      status = -53
	failedToLaunch status = -181
)

func (s status) encode() encoder { return encoder{}.field().uint32(int(s)) }

// Admit finds the rank that has greeted, and makes its backend.
type Admit func(namespace string, rank int) (*World, Backend, error)

// Serve answers one client, and closes conn. It returns an error that is worth a line to the user if it has turned
// the client away, or dropped it.
func Serve(conn io.ReadWriteCloser, admit Admit) error {
	defer conn.Close()
	c := &client{conn: conn, in: bufio.NewReader(conn), slots: make(chan struct{}, maxUnanswered)}
	err := c.serve(admit)
	for _, hungUp := range []error{io.EOF, io.ErrUnexpectedEOF, net.ErrClosed, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, hungUp) {
			return nil
		}
	}
	return err
}

// client is the connection of one rank.
type client struct {
	conn    io.ReadWriteCloser
	in      *bufio.Reader
	writing sync.Mutex
	slots   chan struct{} // holds one for each unanswered request

	world   *World
	backend Backend
	rank    int
	layout  job.MPIWorld // of its world
	block   job.MPIBlock // that holds it
	data    rankData     // what it has committed

	sentNeighbours bool // under the world's lock
}

func (c *client) serve(admit Admit) error {
	self, err := c.readGreeting()
	if err != nil {
		c.turnAway(notSupported)
		return err
	}
	c.rank = int(self.rank)
	if c.world, c.backend, err = admit(self.namespace, c.rank); err != nil {
		c.turnAway(notFound)
		return err
	}
	defer c.backend.Close()
	if !c.enter() {
		c.turnAway(unreachable)
		return fmt.Errorf("a second process of rank %d has called MPI_Init, and is kept out of the MPI world; "+
			"start it without the variables PMIX_* and OMPI_* to give it a world of its own", c.rank)
	}
	defer c.leave()
	c.backend.Init()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if c.layout, err = c.describe(ctx, c.world.Number); err != nil { // the job is ending
		return nil
	}
	c.block, _ = c.layout.BlockOf(c.rank)
	if _, err := c.conn.Write(encoder{}.uint32(int(success)).uint32(c.rank)); err != nil {
		return err
	}
	for {
		if err := c.serveRequest(ctx); err != nil {
			return fmt.Errorf("dropped the PMIx connection of rank %d: %w", c.rank, err)
		}
	}
}

func (c *client) turnAway(why status) { c.conn.Write(encoder{}.uint32(int(why))) }

// readFrame returns a frame's tag and body. The body's memory grows as it arrives, whatever the header has promised.
func (c *client) readFrame(order binary.ByteOrder, limit uint32) (tag uint32, body []byte, err error) {
	header := make([]byte, headerSize)
	if _, err := io.ReadFull(c.in, header); err != nil {
		return 0, nil, err
	}
	length := order.Uint32(header[8:])
	if length > limit {
		return 0, nil, fmt.Errorf("a message of %d bytes is over the limit of %d", length, limit)
	}
	body, err = io.ReadAll(io.LimitReader(c.in, int64(length)))
	if err == nil && len(body) < int(length) {
		err = io.ErrUnexpectedEOF
	}
	return order.Uint32(header[4:]), body, err
}

func (c *client) readGreeting() (self proc, _ error) {
	_, body, err := c.readFrame(binary.NativeEndian, maxGreeting)
	if err != nil {
		return self, fmt.Errorf("dropped a PMIx client: %w", err)
	}
	d := &decoder{rest: body}
	d.cString()         // the kind of credential
	d.take(d.number(4)) // which is only the client's word for its user; the listener has asked the kernel
	if d.number(1) != 0 {
		return self, errors.New("turned away a PMIx tool or launcher: only ranks are served")
	}
	self = proc{d.cString(), uint32(d.number(4))}
	version := d.cString()
	if d.err != nil {
		return self, fmt.Errorf("dropped a PMIx client: %w", d.err)
	}
	const undescribed = 1
	if encoding, buffers := d.cString(), d.number(1); encoding != "v3" || buffers != undescribed {
		return self, fmt.Errorf("rank %d has PMIx %.40q, with the encoding %.10q; muster serves PMIx 3 and later, "+
			"with \"v3\": start this program with its own mpirun in front of muster", self.rank, version, encoding)
	}
	return self, nil
}

// An answer makes the reply to a request, and may wait in order to.
type answer func(context.Context) (encoder, error)

func (c *client) serveRequest(ctx context.Context) error {
	tag, body, err := c.readFrame(binary.BigEndian, maxMessage)
	if err != nil {
		return err
	}
	d := &decoder{rest: body}
	code := d.field().number(1)
	cmd, known := commands[code]
	if !known {
		cmd = command{name: fmt.Sprint("command ", code), parse: (*client).unsupported}
	}
	respond := cmd.parse(c, d)
	if unknown, is := errors.AsType[unknownType](d.err); is {
		respond = fails(unsupportedError{unknown.Error()})
	} else if d.err != nil {
		return fmt.Errorf("%s: %w", cmd.name, d.err)
	}
	if !cmd.waits {
		c.respond(ctx, tag, cmd, respond)
		return nil
	}
	select {
	case c.slots <- struct{}{}:
	default:
		return fmt.Errorf("%d of its requests are unanswered", maxUnanswered)
	}
	acknowledge(c.conn)
	go func() {
		c.respond(ctx, tag, cmd, respond)
		<-c.slots
	}()
	return nil
}

func (c *client) respond(ctx context.Context, tag uint32, cmd command, respond answer) {
	reply, err := respond(ctx)
	if err != nil {
		reply = c.statusOf(cmd, err).encode()
	}
	if reply == nil {
		acknowledge(c.conn)
		return
	}
	c.writing.Lock()
	defer c.writing.Unlock()
	c.conn.Write(append(encoder{}.uint32(c.rank).uint32(int(tag)).uint32(len(reply)).uint32(0), reply...))
}

// unsupportedError names what a request has asked for in vain.
type unsupportedError struct{ what string }

func (e unsupportedError) Error() string { return e.what + " is not supported" }

// statusOf also tells the user of what is unsupported. Other failures follow from an end that the verdict explains,
// or are the program's to handle.
func (c *client) statusOf(cmd command, err error) status {
	if _, is := errors.AsType[unsupportedError](err); is {
		c.backend.Notice(fmt.Errorf("PMIx %s: %w", cmd.name, err))
		return notSupported
	}
	switch {
	case errors.Is(err, ErrAbsent):
		return notFound
	case errors.Is(err, context.DeadlineExceeded):
		return timedOut
	case cmd.failure != success:
		return cmd.failure
	}
	return failure
}

// enter reports whether the rank was free. Only one process at a time may be the rank.
func (c *client) enter() bool {
	w := c.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.connected == nil {
		w.connected, w.committed = map[int]*client{}, map[int]encoder{}
	}
	if w.connected[c.rank] != nil {
		return false
	}
	w.connected[c.rank] = c
	return true
}

// leave frees the rank for its next program.
func (c *client) leave() {
	c.world.mu.Lock()
	defer c.world.mu.Unlock()
	if c.world.connected[c.rank] == c {
		delete(c.world.connected, c.rank)
	}
}
