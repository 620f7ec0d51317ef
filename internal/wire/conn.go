package wire

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxQueued frames may wait for a peer that does not read. A suspended driver is sent this many results by 4,096
	// ranks, if it had submitted all the tasks that it may.
	maxQueued = 4 << 20
	// maxUnread bytes of their bodies may wait for a client.
	maxUnread = 4 << 30
	// lingerTime is how long Close lets queued frames take.
	lingerTime = 10 * time.Second
	batchBytes = 64 << 10
	// TLS has a buffer of its own, so a small one in front of it costs no system calls.
	readBuffer, secureReadBuffer = 4 << 10, 2 << 10
)

// ping keeps a watched link from falling silent.
type ping struct{}

// flushMark stands in the queue in place of a message, and is closed when those before it have been written.
type flushMark chan struct{}

func init() { Register(ping{}, TooLarge{}) }

// Conn is a Link over a byte stream.
type Conn struct {
	stream   io.ReadWriteCloser
	unix     *unixStream // nil where descriptors cannot be passed
	reader   *bufio.Reader
	failed   bool       // belongs to Receive
	parsed   lastHeader // likewise
	out      *queue
	unsent   error // belongs to write. After one, only the reader can tell the rest: the peer's last frames may be unread
	done     chan struct{}
	liveness liveness
	cause    atomic.Pointer[error]

	goodbye func(error) any // set if the peer is a client
}

// NewConn takes over a stream.
func NewConn(stream io.ReadWriteCloser) *Conn {
	c := &Conn{stream: stream, out: newQueue(), done: make(chan struct{})}
	if conn, ok := stream.(*net.UnixConn); ok {
		c.unix = newUnixStream(conn)
		c.stream = c.unix
	}
	size := readBuffer
	if _, secure := stream.(*tls.Conn); secure { // a leader has thousands, which are mostly idle
		size, c.out.reader = secureReadBuffer, c.write
	} else {
		go c.write()
	}
	c.reader = bufio.NewReaderSize(livenessReader{c.stream, &c.liveness}, size)
	return c
}

// LimitAsClient holds the peer to the limits of a client. If it breaks them, or the format, it is sent the message that
// goodbye makes of the reason. Call it before Send and Receive.
func (c *Conn) LimitAsClient(goodbye func(error) any) { c.goodbye = goodbye }

func (c *Conn) Send(f Frame) {
	if frames, load := c.out.push(f); frames > maxQueued || load > maxUnread && c.goodbye != nil {
		c.Abort(errors.New("it does not read what is sent to it"))
	}
}

func (c *Conn) Throttle() { c.out.pace() }

// Flush waits until the frames sent so far have been written, or the link has ended.
func (c *Conn) Flush() {
	written := make(flushMark)
	c.Send(Frame{Message: written})
	select {
	case <-written:
	case <-c.done:
	}
}

func (c *Conn) Receive() (Frame, error) {
	for !c.failed {
		f, err := c.read()
		if err != nil {
			c.fail(err)
			break
		}
		if _, isPing := f.Message.(ping); !isPing {
			return f, nil
		}
	}
	return Frame{}, *c.cause.Load()
}

// appendArrived appends the frames that lie whole in the buffer. It leaves an error for the next Receive.
func (c *Conn) appendArrived(frames []Frame) []Frame {
	for !c.failed && c.reader.Buffered() >= prefixSize {
		head, _ := c.reader.Peek(prefixSize)
		if p, err := parsePrefix(head, maxHeader); err != nil || prefixSize+uint64(p.header)+p.body > uint64(c.reader.Buffered()) {
			break
		}
		if f, err := c.read(); err != nil {
			c.fail(err)
		} else if _, isPing := f.Message.(ping); !isPing {
			frames = append(frames, f)
		}
	}
	return frames
}

func (c *Conn) fail(err error) {
	c.failed = true
	c.unix.discard()
	if _, theirs := errors.AsType[violation](err); theirs && c.goodbye != nil && c.cause.CompareAndSwap(nil, &err) {
		c.Send(Frame{Message: c.goodbye(err)})
		c.Close()
		return
	}
	c.Abort(err)
}

func (c *Conn) read() (f Frame, err error) {
	head, err := c.reader.Peek(prefixSize)
	if err != nil {
		return f, err
	}
	headerLimit := maxHeader
	if c.goodbye != nil {
		headerLimit = maxRequest
	}
	p, err := parsePrefix(head, headerLimit)
	if err != nil {
		return f, err
	}
	c.reader.Discard(prefixSize)
	header, err := c.next(int(p.header))
	if err != nil {
		return f, err
	}
	f = Frame{Call: p.call, Client: p.client}
	if f.Message, err = c.parsed.parse(header); err != nil {
		return f, err
	}
	if _, bulky := f.Message.(Bulky); p.body > maxBody && !bulky {
		return f, violationf("%T with a body of %d bytes: the most is %d", f.Message, p.body, maxBody)
	}
	if p.files > 0 {
		f.Body, err = c.unix.claim(int(p.files), int64(p.body))
	} else if p.body > 0 {
		f.Body, err = readBlob(c.reader, int64(p.body))
	}
	return f, err
}

// next returns n bytes, which are valid until the next read.
func (c *Conn) next(n int) ([]byte, error) {
	if n <= c.reader.Size() {
		data, err := c.reader.Peek(n)
		c.reader.Discard(len(data))
		return data, err
	}
	if n <= batchBytes {
		data := make([]byte, n)
		_, err := io.ReadFull(c.reader, data)
		return data, err
	}
	data, err := io.ReadAll(io.LimitReader(c.reader, int64(n)))
	if err == nil && len(data) < n {
		err = io.ErrUnexpectedEOF
	}
	return data, err
}

var writeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// write sends what is queued, as many frames to a system call as there are.
func (c *Conn) write() {
	buf := writeBuffers.Get().(*[]byte)
	defer writeBuffers.Put(buf)
	batch, closed := c.out.take(nil)
	for ; len(batch) > 0; batch, closed = c.out.take(batch) {
		*buf, c.unsent = c.writeBatch((*buf)[:0], batch, c.unsent)
	}
	if closed {
		c.stream.Close()
		close(c.done)
	}
}

// writeBatch only releases the frames once there has been an error.
func (c *Conn) writeBatch(buf []byte, batch []Frame, err error) ([]byte, error) {
	for i, f := range batch {
		mark, isMark := f.Message.(flushMark)
		if err == nil && !isMark {
			buf, err = c.encode(buf, f)
		}
		if err == nil && (isMark || i == len(batch)-1 || len(buf) >= batchBytes) {
			buf, err = c.flush(buf)
		}
		if isMark {
			close(mark)
		}
		f.Body.Release()
	}
	if _, broken := errors.AsType[*os.SyscallError](err); err != nil && !broken {
		c.Abort(err)
	}
	return buf, err
}

func (c *Conn) encode(buf []byte, f Frame) (_ []byte, err error) {
	files := f.Body.Files()
	if files != nil && c.unix != nil {
		if buf, err = c.flush(buf); err != nil {
			return nil, err
		}
		if buf, err = appendHead(buf, f, len(files), maxHeader); err != nil {
			return nil, err
		}
		err = c.unix.writeWithFiles(buf, files)
		buf = buf[:0]
		if !errors.Is(err, errTooManyInFlight) || f.Body.size == 0 { // a body in shared memory can go as bytes instead
			return buf, err
		}
	}
	if buf, err = appendHead(buf, f, 0, maxHeader); err != nil || f.Body == nil {
		return buf, err
	}
	if files == nil && f.Body.size < batchBytes {
		return append(buf, f.Body.bytes...), nil
	}
	if buf, err = c.flush(buf); err != nil {
		return nil, err
	}
	if files == nil {
		_, err = c.stream.Write(f.Body.bytes)
		return buf, err
	}
	n, err := io.CopyBuffer(struct{ io.Writer }{c.stream}, io.NewSectionReader(files[0], 0, f.Body.size), make([]byte, shareFrom))
	if err == nil && n < f.Body.size { // the peer would take the next frames for the rest
		err = errors.New("a frame's shared memory has shrunk")
	}
	return buf, err
}

func (c *Conn) flush(buf []byte) (_ []byte, err error) {
	if len(buf) > 0 {
		_, err = c.stream.Write(buf)
	}
	if cap(buf) > 4*batchBytes {
		return nil, err
	}
	return buf[:0], err
}

func (c *Conn) Close() {
	c.out.close()
	if stream, ok := c.stream.(interface{ SetWriteDeadline(time.Time) error }); ok {
		stream.SetWriteDeadline(time.Now().Add(lingerTime))
	}
}

// Done is closed when the stream is, which after Close means that the queued frames have left.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Abort breaks the link at once. Receive returns the first cause given.
func (c *Conn) Abort(cause error) {
	c.cause.CompareAndSwap(nil, &cause)
	c.out.close()
	c.socket().Close() // TLS would first try to say goodbye
}

// socket is the stream, or what carries it if it is encrypted.
func (c *Conn) socket() io.Closer {
	if secure, ok := c.stream.(interface{ NetConn() net.Conn }); ok {
		return secure.NetConn()
	}
	return c.stream
}

// Why puts the error that ended a link in a user's words.
func Why(err error) string {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return "its connection closed"
	}
	if call, ok := errors.AsType[*os.SyscallError](err); ok {
		return call.Err.Error()
	}
	return err.Error()
}
