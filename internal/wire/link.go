package wire

import (
	"io"
	"sync"
)

// Link is one end of an ordered, two-way channel of frames.
type Link interface {
	// Send queues a frame and never blocks; the protocol above bounds what is outstanding. Frames sent on a
	// broken link are dropped, and Receive tells.
	Send(Frame)
	// Throttle waits while much is queued. It slows a sender that nothing else bounds.
	Throttle()
	// Receive waits for the next frame. It is for one goroutine only.
	Receive() (Frame, error)
	// Close ends the link once the queued frames have left. It does not wait for that.
	Close()
}

// Serve passes each frame to handle, which takes over its body, and returns the error that ends the link.
func Serve(link Link, handle func(Frame)) error {
	for {
		f, err := link.Receive()
		if err != nil {
			return err
		}
		handle(f)
	}
}

// ServeBatches is Serve for a handler that takes over all the frames that have arrived together. Its replies to them
// can then leave together too.
func ServeBatches(link Link, handle func([]Frame)) error {
	conn, _ := link.(*Conn)
	for {
		f, err := link.Receive()
		if err != nil {
			return err
		}
		frames := []Frame{f}
		if conn != nil {
			frames = conn.appendArrived(frames)
		}
		handle(frames)
	}
}

// Throttle waits while more than this many frames, or bytes of their bodies, are queued.
const paceFrames, paceBytes = 16 << 10, 64 << 20

// queue hands frames from any goroutine to one reader.
type queue struct {
	mu     sync.Mutex
	frames []Frame
	load   int64
	closed bool
	wake   chan struct{}
	room   sync.Cond

	// If set, this is the reader. It is started whenever there is something to take, and take does not wait.
	reader  func()
	reading bool
}

func newQueue() *queue {
	q := &queue{wake: make(chan struct{}, 1)}
	q.room.L = &q.mu
	return q
}

// push returns what is then queued.
func (q *queue) push(f Frame) (frames int, load int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		f.Body.Retain()
		q.frames, q.load = append(q.frames, f), q.load+f.load()
		q.signal()
	}
	return len(q.frames), q.load
}

func (q *queue) pace() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.closed && (len(q.frames) > paceFrames || q.load > paceBytes) {
		q.room.Wait()
	}
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.room.Broadcast()
	q.signal()
}

func (q *queue) signal() {
	if q.reader != nil && !q.reading {
		q.reading = true
		go q.reader()
	}
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

// take waits for frames and returns them all, or none once the queue is closed and empty. It reuses spent, the
// previous batch.
func (q *queue) take(spent []Frame) (_ []Frame, closed bool) {
	clear(spent)
	for {
		q.mu.Lock()
		frames, closed := q.frames, q.closed
		if len(frames) > 0 {
			q.frames, q.load = spent[:0], 0
			q.room.Broadcast()
		}
		q.reading = len(frames) > 0 || closed
		q.mu.Unlock()
		if len(frames) > 0 || closed || q.reader != nil {
			return frames, closed
		}
		<-q.wake
	}
}

// Pipe returns the two ends of a link within one process. Messages cross it as they are, so neither end may change
// what one points to.
func Pipe() (Link, Link) {
	a, b := newQueue(), newQueue()
	return &pipeEnd{in: a, out: b}, &pipeEnd{in: b, out: a}
}

type pipeEnd struct {
	in, out *queue
	batch   []Frame
	next    int
}

func (p *pipeEnd) Send(f Frame) { p.out.push(f) }

func (p *pipeEnd) Throttle() { p.out.pace() }

func (p *pipeEnd) Receive() (Frame, error) {
	if p.next == len(p.batch) {
		p.batch, _ = p.in.take(p.batch)
		p.next = 0
		if len(p.batch) == 0 {
			p.batch = nil
			return Frame{}, io.EOF
		}
	}
	p.next++
	return p.batch[p.next-1], nil
}

func (p *pipeEnd) Close() {
	p.out.close()
	p.in.close()
}
