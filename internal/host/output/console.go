// Package output relays what processes print: in whole, labelled lines, without loss, and in bounded memory, so
// that a slow reader slows the writers.
package output

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/term"
)

// How long an unfinished line may keep the others waiting. Then it is broken, and goes on under a new label.
const (
	terminalHold = time.Second
	fileHold     = 5 * time.Second
)

// Traits describes where a stdout and a stderr lead.
type Traits struct {
	OutTerminal, ErrTerminal bool
	Same                     bool // both lead to one place
	Colour                   bool
}

// StdTraits looks at this process's stdout and stderr.
func StdTraits() Traits {
	out, outErr := os.Stdout.Stat()
	err, errErr := os.Stderr.Stat()
	return Traits{
		OutTerminal: term.IsTerminal(1),
		ErrTerminal: term.IsTerminal(2),
		Same:        outErr == nil && errErr == nil && os.SameFile(out, err),
		Colour:      os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb",
	}
}

// Console is a stdout and a stderr that many streams share.
type Console struct{ Out, Err *Sink }

// NewConsole wraps two writers. When one fails, failed hears of it once, and its further output is dropped.
func NewConsole(stdout, stderr io.Writer, traits Traits, failed func(name string, err error)) *Console {
	c := &Console{
		Out: &Sink{name: "stdout", out: stdout, terminal: traits.OutTerminal, lock: &lineLock{}, failed: failed},
		Err: &Sink{name: "stderr", out: stderr, terminal: traits.ErrTerminal, lock: &lineLock{}, failed: failed},
	}
	c.Out.colour, c.Err.colour = traits.Colour && traits.OutTerminal, traits.Colour && traits.ErrTerminal
	if traits.Same {
		c.Err.lock = c.Out.lock
	}
	return c
}

// Say prints lines of muster's own.
func (c *Console) Say(lines ...string) {
	if len(lines) > 0 {
		c.Err.put(&Writer{label: "muster: "}, []byte(strings.Join(lines, "\n")+"\n"), false)
	}
}

// Busy reports whether a write is under way, which it is for as long as a slow reader holds it up.
func (c *Console) Busy() bool { return c.Out.writing.Load() || c.Err.writing.Load() }

// Progress shows a line on a terminal until anything else is printed. An empty one takes it away.
func (c *Console) Progress(line string) {
	l := c.Err.lock
	l.Lock()
	defer l.Unlock()
	l.eraseProgress()
	if line != "" && l.owner == nil {
		// Wrapping is turned off meanwhile, since only one row could be erased.
		c.Err.write([]byte("\x1b[?7lmuster: " + line + "\x1b[?7h\r"))
		l.progress = c.Err
	}
}

func (l *lineLock) eraseProgress() {
	if l.progress != nil {
		l.progress.write([]byte("\x1b[K"))
		l.progress = nil
	}
}

// Sink is one destination.
type Sink struct {
	name             string
	out              io.Writer
	terminal, colour bool
	lock             *lineLock
	failed           func(name string, err error)
	broken           bool
	writing          atomic.Bool
}

// lineLock keeps lines whole. A writer that leaves one unfinished owns the lock until it ends the line, or time runs out.
type lineLock struct {
	sync.Mutex
	owner    *Writer
	until    time.Time
	released chan struct{}
	buf      []byte
	progress *Sink // which shows a progress line
}

// Writer writes one source's text to a sink, under its label.
type Writer struct {
	sink  *Sink
	label string
	cut   bool // its present line has been broken, so nobody waits for the rest
}

// Terminal reports whether the sink is a terminal.
func (s *Sink) Terminal() bool { return s.terminal }

// Prefixed returns a writer whose lines begin with this very text.
func (s *Sink) Prefixed(text string) *Writer { return &Writer{sink: s, label: text} }

// Plain returns a writer without a label.
func (s *Sink) Plain() *Writer { return &Writer{sink: s} }

// Named returns a writer whose lines begin with a name in brackets.
func (s *Sink) Named(name string) *Writer { return &Writer{sink: s, label: "[" + name + "] "} }

// Labelled is Named, in the colour of a rank.
func (s *Sink) Labelled(name string, rank int) *Writer {
	if !s.colour {
		return s.Named(name)
	}
	palette := [...]int{36, 33, 32, 35, 34, 96, 93, 92, 95, 94} // no red, which would look like an error
	return &Writer{sink: s, label: fmt.Sprintf("\x1b[%dm[%s]\x1b[0m ", palette[rank%len(palette)], name)}
}

// Write relays what another console has written: text that is in lines already, or nothing for ReleaseLine.
func (w *Writer) Write(text []byte) (int, error) {
	if len(text) > 0 {
		w.sink.put(w, text, len(text) >= readSize)
	} else {
		w.ReleaseLine()
	}
	return len(text), nil
}

// put writes text, waiting while another writer has a line unfinished. With more, this line is unfinished only because
// it is very long.
func (s *Sink) put(w *Writer, text []byte, more bool) {
	l := s.lock
	l.Lock()
	defer l.Unlock()
	for l.heldAgainst(w) {
		released, timer := l.released, time.NewTimer(time.Until(l.until))
		l.Unlock()
		select {
		case <-released:
		case <-timer.C:
		}
		l.Lock()
	}
	if l.owner != nil && l.owner != w {
		l.owner.sink.write([]byte("\n"))
		l.owner.cut = true
		l.release()
	}

	l.eraseProgress()
	continues, began := l.owner == w, time.Now()
	if w.label == "" {
		s.write(text)
	} else {
		l.buf = s.appendLabelled(l.buf[:0], w.label, text, continues)
		s.write(l.buf)
	}

	open := text[bytes.LastIndexByte(text, '\n')+1:]
	if len(open) < len(text) {
		w.cut = false
		if continues {
			l.release()
		}
	}
	if len(open) == 0 {
		return
	}
	if l.owner == nil {
		l.owner, l.released, more = w, make(chan struct{}), true
	}
	switch {
	case w.cut, len(open) < readSize && bytes.IndexByte(open, '\r') >= 0: // a progress bar will draw itself again
		l.until = time.Time{}
	case more && s.terminal:
		l.until = time.Now().Add(terminalHold)
	case more:
		l.until = time.Now().Add(fileHold)
	default: // time lost to a slow reader is not the owner's fault
		l.until = l.until.Add(time.Since(began))
	}
}

func (l *lineLock) heldAgainst(w *Writer) bool {
	return l.owner != nil && l.owner != w && time.Now().Before(l.until)
}

// MustWait reports whether another writer has a line unfinished.
func (w *Writer) MustWait() bool {
	if w == nil {
		return false
	}
	l := w.sink.lock
	l.Lock()
	defer l.Unlock()
	return l.heldAgainst(w)
}

func (l *lineLock) release() {
	close(l.released)
	l.owner = nil
}

// ReleaseLine says that the unfinished line will not go on, so that nobody waits for it. A sink that leads to another
// console passes that on as an empty write.
func (w *Writer) ReleaseLine() {
	l := w.sink.lock
	l.Lock()
	defer l.Unlock()
	if l.owner == w {
		close(l.released)
		l.until, l.released = time.Time{}, make(chan struct{})
		if _, isFile := w.sink.out.(*os.File); !isFile {
			w.sink.write(nil)
		}
	}
}

func (s *Sink) appendLabelled(buf []byte, label string, text []byte, continues bool) []byte {
	for line := range bytes.Lines(text) {
		if !continues {
			buf = append(buf, label...)
		}
		// On a terminal, what follows a carriage return would overwrite the label.
		for s.terminal {
			i := bytes.IndexByte(line, '\r') + 1
			if i == 0 || i < len(line) && line[i] == '\n' {
				break
			}
			buf, line = append(append(buf, line[:i]...), label...), line[i:]
		}
		buf, continues = append(buf, line...), false
	}
	return buf
}

func (s *Sink) write(data []byte) {
	if s.broken {
		return
	}
	s.writing.Store(true)
	defer s.writing.Store(false)
	n, err := s.out.Write(data)
	for errors.Is(err, syscall.EAGAIN) { // a rank that shares our terminal has made it non-blocking
		time.Sleep(time.Millisecond)
		data = data[n:]
		n, err = s.out.Write(data)
	}
	if err != nil {
		s.broken = true
		s.failed(s.name, err)
	}
}
