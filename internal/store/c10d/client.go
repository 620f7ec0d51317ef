package c10d

import (
	"bufio"
	"encoding/binary"
	"net"
	"time"

	"github.com/muster/muster/internal/store"
)

// The one-byte replies.
const (
	replyReady    = 0
	replyMissing  = 1 // to opCheck
	replyCanceled = 1 // to opCancelWait
)

// memberKey is the counter to which a client adds 1 on connecting, if it was told the size of its world.
const memberKey = "init/"

// A client is the server's side of one connection.
//
// It is still read while it is blocked in a wait, because timeouts are the client's: it sends
// opCancelWait. The wait's reply is sent by whoever supplies the last key. It keeps its place among the others, since
// a client flushes before it starts a wait, and ends the wait before it serves another request.
type client struct {
	server *Server
	conn   conn
	round  *round // nil until the first request that uses keys
	member bool

	decoder decoder
	worker  *worker // while it is in the middle of a request or a reply

	arriving, waiting claim // for the request that is being read, and the one that is blocked

	blocked    *wait
	cancelWait func() bool
}

type wait struct {
	store *store.Store
	keys  []string
	since time.Time
}

func newClient(s *Server, conn conn) *client {
	c := &client{server: s, conn: conn, arriving: claim{budget: &s.budget}, waiting: claim{budget: &s.budget}}
	c.decoder.held = &c.arriving
	return c
}

// serve returns once the client has no more requests for now, or with the error that ends the connection. It leaves
// nothing in the reader that matters, and uses r for each request.
func (c *client) serve(in *bufio.Reader, r *request) error {
	d := &c.decoder
	d.in = in
	for {
		c.conn.midRequest = false
		if err := d.await(); err == errIdle {
			return nil
		} else if err != nil {
			return err
		}
		c.conn.midRequest = true
		if err := d.decode(r); err != nil {
			return err
		}
		c.server.requests.Add(1)
		c.endWait()
		if err := c.execute(r); err != nil {
			return err
		}
		r.empty()
		c.arriving.release()
	}
}

func (c *client) close() {
	if c.member {
		c.round.broken = true
	}
	c.conn.close()
	c.arriving.release()
	c.endWait()
}

func (c *client) execute(r *request) (err error) {
	if c.round == nil && r.op != opValidate && r.op != opPing {
		if c.server.refusing {
			return net.ErrClosed
		}
		c.member = r.op == opAdd && r.keys[0] == memberKey
		c.round = c.server.rounds.join(c.member)
	}
	switch r.op {
	case opPing:
		c.conn.out = binary.LittleEndian.AppendUint32(c.conn.out, uint32(r.number))
	case opSet, opMultiSet:
		for i := 0; i < len(r.keys) && err == nil; i++ {
			// Unlike Set, this takes the value over without copying it.
			err = c.round.Update(r.keys[i], func([]byte, bool) ([]byte, bool) { return r.values[i], true })
		}
	case opGet, opMultiGet:
		for i := 0; i < len(r.keys) && err == nil; i++ {
			value, _ := c.round.Get(r.keys[i])
			err = c.replyBytes(value)
		}
	case opCompareSet:
		var value []byte
		if value, err = c.round.compareSet(r.keys[0], r.values[0], r.values[1]); err == nil {
			err = c.replyBytes(value)
		}
	case opAdd:
		var sum int64
		if sum, err = c.round.add(r.keys[0], r.number); err == nil {
			c.replyInt(sum)
		}
	case opAppend:
		err = c.round.Append(r.keys[0], r.values[0])
	case opDelete:
		if c.round.Delete(r.keys[0]) {
			c.replyInt(1)
		} else {
			c.replyInt(0)
		}
	case opNumKeys:
		c.replyInt(int64(c.round.Len()))
	case opListKeys:
		keys := c.round.Keys()
		c.replyInt(int64(len(keys)))
		for i := 0; i < len(keys) && err == nil; i++ {
			err = c.replyBytes([]byte(keys[i]))
		}
	case opCheck:
		if len(c.round.Missing(r.keys)) == 0 {
			c.replyByte(replyReady)
		} else {
			c.replyByte(replyMissing)
		}
	case opWait:
		err = c.wait(r.keys)
	case opBarrier:
		err = c.barrier(r.keys[0], r.number)
	case opCancelWait:
		c.replyByte(replyCanceled)
	case opQueuePush:
		err = c.round.Push(r.keys[0], r.values[0])
	case opQueuePop:
		item, length := c.round.Pop(r.keys[0])
		c.replyInt(int64(length))
		if length > 0 {
			err = c.replyBytes(item)
		}
	case opQueueLen:
		c.replyInt(int64(c.round.QueueLen(r.keys[0])))
	}
	return err
}

func (c *client) replyByte(b byte) { c.conn.out = append(c.conn.out, b) }
func (c *client) replyInt(n int64) {
	c.conn.out = binary.LittleEndian.AppendUint64(c.conn.out, uint64(n))
}

// replyBytes sends a long value straight from the store, so that many readers of it cost no memory.
func (c *client) replyBytes(value []byte) error {
	c.replyInt(int64(len(value)))
	if len(c.conn.out)+len(value) <= flushSize {
		c.conn.out = append(c.conn.out, value...)
		return nil
	}
	if err := c.conn.flush(); err != nil {
		return err
	}
	return c.conn.send(value)
}

func (c *client) wait(keys []string) error {
	missing := c.round.Missing(keys)
	if len(missing) == 0 {
		c.replyByte(replyReady)
		return nil
	}
	if err := c.conn.flush(); err != nil {
		return err
	}
	c.startWait(c.round.Store, missing)
	return nil
}

// barrier counts the client in. The count is never reset, so a key that has been used lets everyone pass.
func (c *client) barrier(key string, size int64) error {
	if err := c.conn.flush(); err != nil {
		return err
	}
	arrived, err := c.round.add(key, 1)
	if err != nil {
		return err
	}
	if arrived < size {
		c.startWait(c.round.gates, []string{key})
		return nil
	}
	c.replyByte(replyReady)
	return c.round.openGate(key)
}

func (c *client) startWait(in *store.Store, keys []string) {
	c.blocked = &wait{store: in, keys: keys, since: time.Now()}
	c.waiting.takeOver(&c.arriving)
	c.cancelWait = in.Watch(keys, func() {
		c.blocked = nil
		c.waiting.release()
		c.conn.sendByte(replyReady)
	})
}

// endWait makes sure that a reply which has not been sent never will be.
func (c *client) endWait() {
	if c.blocked != nil {
		c.cancelWait()
		c.blocked = nil
		c.waiting.release()
	}
}
