package c10d

import (
	"bufio"
	"iter"
)

// A worker is a coroutine, with a buffer, on which a client's requests are served. A client keeps one only while it is
// in the middle of a request or a reply. So one worker serves nearly all of them, and stays in the CPU's cache.
type worker struct {
	client *client // nil between turns
	err    error   // that ended the last turn
	resume func() (struct{}, bool)
	stop   func()
}

func newWorker() *worker {
	w := &worker{}
	w.resume, w.stop = iter.Pull(func(yield func(struct{}) bool) {
		in, r := bufio.NewReaderSize(nil, bufferSize), new(request)
		for more := true; more; more = yield(struct{}{}) {
			c := w.client
			c.conn.yield = yield
			in.Reset(&c.conn)
			w.err, w.client = c.serve(in, r), nil
			r.empty()
		}
	})
	return w
}

// takeTurn serves a client whose socket is ready.
func (s *Server) takeTurn(c *client) {
	c.conn.readable, c.conn.idleChecks = !c.conn.writing, 0
	if c.worker == nil {
		if s.spare == nil {
			s.spare = newWorker()
		}
		c.worker, s.spare = s.spare, nil
		c.worker.client = c
	}
	w := c.worker
	if w.resume(); w.client != nil {
		return
	}
	c.worker = nil
	s.keepSpare(w)
	if w.err != nil {
		if !isHangUp(w.err) {
			s.reportDrop(c, w.err)
		}
		s.drop(c)
	}
}

// keepSpare replaces the worker that waits for the next turn.
func (s *Server) keepSpare(w *worker) {
	if s.spare != nil {
		s.spare.stop()
	}
	s.spare = w
}
