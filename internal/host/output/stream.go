package output

import (
	"bytes"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

const (
	readSize = 64 << 10
	// lineWait is how long the start of a line waits for its end. Then it is shown, as a prompt or a progress bar.
	lineWait = 30 * time.Millisecond
	// maxInPipe is the most that a pipe can hold. Reading this much has taken all that was there before.
	maxInPipe = 1 << 20
)

// buffers are held only during a read, so a thousand quiet streams cost little.
var buffers = sync.Pool{New: func() any { return new([readSize]byte) }}

// Stream relays one pipe.
type Stream struct {
	pipe   *os.File
	raw    syscall.RawConn
	taps   []io.Writer
	writer atomic.Pointer[Writer]
	done   chan struct{}

	mu      sync.Mutex
	pending []byte  // the start of a line, or text that waits for another writer's line to end
	open    *Writer // which has shown the start of the present line
	timer   *time.Timer
}

// Relay takes over the non-blocking end of a pipe. Its text goes to the writer, if there is one, and to each tap.
func Relay(pipe *os.File, writer *Writer, taps ...io.Writer) *Stream {
	s := &Stream{pipe: pipe, taps: taps, done: make(chan struct{})}
	s.raw, _ = pipe.SyscallConn() // fails only for a nil file
	s.writer.Store(writer)
	go func() {
		defer close(s.done)
		s.raw.Read(func(fd uintptr) (eof bool) {
			for more := true; more; {
				s.mu.Lock()
				more, eof = s.read(fd)
				s.mu.Unlock()
			}
			return eof
		})
		s.Flush()
		pipe.Close()
	}()
	return s
}

// Redirect sends the text that is read from now on to another writer.
func (s *Stream) Redirect(writer *Writer) { s.writer.Store(writer) }

// Flush relays all that has been written to the pipe so far, an unfinished line too.
func (s *Stream) Flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drain()
	s.showPending(false)
	if s.open != nil {
		s.open.ReleaseLine()
		s.open = nil
	}
}

// FlushLines is Flush for a pipe that is still being written to: an unfinished line goes on waiting for its end.
func (s *Stream) FlushLines() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drain()
	if end := bytes.LastIndexByte(s.pending, '\n') + 1; end > 0 {
		s.show(s.pending[:end], false)
		s.pending, s.open = s.pending[end:], nil
	}
}

func (s *Stream) drain() {
	s.raw.Control(func(fd uintptr) {
		for n, more := 0, true; more && n <= maxInPipe; n += readSize {
			more, _ = s.read(fd)
		}
	})
}

// AwaitEnd reports whether every writer has closed the pipe, and all has been relayed, within the time.
func (s *Stream) AwaitEnd(timeout time.Duration) bool {
	select {
	case <-s.done:
		return true
	case <-time.After(timeout):
		return false
	}
}

// Close relays what is in the pipe, and does not wait for a process that still holds its other end.
func (s *Stream) Close() {
	s.pipe.SetReadDeadline(time.Unix(1, 0))
	<-s.done
}

// read relays one buffer of the pipe, and reports whether to read again at once.
func (s *Stream) read(fd uintptr) (more, eof bool) {
	buf := buffers.Get().(*[readSize]byte)
	defer buffers.Put(buf)
	// The pipe never blocks, and is looked into after every task, so the scheduler is not told of the call.
	n, _, errno := syscall.RawSyscall(syscall.SYS_READ, fd, uintptr(unsafe.Pointer(buf)), readSize)
	if errno != 0 || n == 0 {
		return false, errno != syscall.EAGAIN
	}
	text := buf[:n]
	for _, tap := range s.taps {
		tap.Write(text)
	}

	// Reading goes on while another writer has the line, so that the taps learn of a traceback when it is printed.
	if len(s.pending)+len(text) < readSize && s.writer.Load().MustWait() {
		s.pending = append(s.pending, text...)
		s.showLater()
		return true, false
	}
	if end := bytes.LastIndexByte(text, '\n') + 1; end > 0 {
		lines := text[:end]
		if len(s.pending) > 0 {
			lines = append(s.pending, lines...)
			s.pending = lines[:0]
		}
		s.show(lines, false)
		text, s.open = text[end:], nil
	}
	wasEmpty := len(s.pending) == 0
	s.pending = append(s.pending, text...)
	switch {
	case len(s.pending) == 0:
	case len(s.pending) >= readSize || s.open != nil:
		s.showPending(len(s.pending) >= readSize/2)
	case wasEmpty:
		s.showLater()
	}
	return true, false
}

func (s *Stream) showLater() {
	if s.timer != nil {
		s.timer.Reset(lineWait)
		return
	}
	s.timer = time.AfterFunc(lineWait, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if len(s.pending) > 0 && s.writer.Load().MustWait() {
			s.showLater()
		} else {
			s.showPending(false)
		}
	})
}

func (s *Stream) showPending(more bool) {
	if n := len(s.pending); n > 0 {
		s.open = s.show(s.pending, more)
		if s.pending[n-1] == '\n' {
			s.open = nil
		}
	}
	s.pending = nil
}

func (s *Stream) show(text []byte, more bool) *Writer {
	writer := s.writer.Load()
	if writer != nil {
		writer.sink.put(writer, text, more)
	}
	return writer
}
