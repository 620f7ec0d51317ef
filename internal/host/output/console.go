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

// Traits is what matters about a pair of destinations.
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
		Out: &Sink{name: "stdout", w: stdout, terminal: traits.OutTerminal, floor: &floor{}, failed: failed},
		Err: &Sink{name: "stderr", w: stderr, terminal: traits.ErrTerminal, floor: &floor{}, failed: failed},
	}
	c.Out.colour, c.Err.colour = traits.Colour && traits.OutTerminal, traits.Colour && traits.ErrTerminal
	if traits.Same {
		c.Err.floor = c.Out.floor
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
	f := c.Err.floor
	f.Lock()
	defer f.Unlock()
	f.eraseProgress()
	if line != "" && f.owner == nil {
		// Wrapping is turned off meanwhile, since only one row could be erased.
		c.Err.write([]byte("\x1b[?7lmuster: " + line + "\x1b[?7h\r"))
		f.progress = c.Err
	}
}

func (f *floor) eraseProgress() {
	if f.progress != nil {
		f.progress.write([]byte("\x1b[K"))
		f.progress = nil
	}
}

// Sink is one destination.
type Sink struct {
	name             string
	w                io.Writer
	terminal, colour bool
	floor            *floor
	failed           func(name string, err error)
	broken           bool
	writing          atomic.Bool
}

// floor is the right to write. Whoever leaves a line unfinished keeps it, for a while.
type floor struct {
	sync.Mutex
	owner    *Writer
	until    time.Time
	released chan struct{}
	buf      []byte
	progress *Sink // which shows a progress line
}

// Writer is one writer's place at a sink.
type Writer struct {
	sink  *Sink
	label string
	cut   bool // its present line has been broken, so nobody waits for the rest
}

// Terminal reports whether a person is watching.
func (s *Sink) Terminal() bool { return s.terminal }

// Plain returns a voice without a label.
func (s *Sink) Plain() *Writer { return &Writer{sink: s} }

// Named returns a voice whose lines begin with a name in brackets.
func (s *Sink) Named(name string) *Writer { return &Writer{sink: s, label: "[" + name + "] "} }

// Labelled returns the voice of a rank.
func (s *Sink) Labelled(rank int) *Writer {
	if !s.colour {
		return s.Named(fmt.Sprint(rank))
	}
	palette := [...]int{36, 33, 32, 35, 34, 96, 93, 92, 95, 94} // no red, which would look like an error
	return &Writer{sink: s, label: fmt.Sprintf("\x1b[%dm[%d]\x1b[0m ", palette[rank%len(palette)], rank)}
}

// Write relays what another console has written: text that is in lines already, or nothing for ReleaseLine.
func (v *Writer) Write(text []byte) (int, error) {
	if len(text) > 0 {
		v.sink.put(v, text, len(text) >= readSize)
	} else {
		v.ReleaseLine()
	}
	return len(text), nil
}

// put writes text, waiting while another voice has the floor. With more, the line is unfinished only because it is
// very long.
func (s *Sink) put(v *Writer, text []byte, more bool) {
	f := s.floor
	f.Lock()
	defer f.Unlock()
	for f.heldAgainst(v) {
		released, timer := f.released, time.NewTimer(time.Until(f.until))
		f.Unlock()
		select {
		case <-released:
		case <-timer.C:
		}
		f.Lock()
	}
	if f.owner != nil && f.owner != v {
		f.owner.sink.write([]byte("\n"))
		f.owner.cut = true
		f.release()
	}

	f.eraseProgress()
	continues, began := f.owner == v, time.Now()
	if v.label == "" {
		s.write(text)
	} else {
		f.buf = s.appendLabelled(f.buf[:0], v.label, text, continues)
		s.write(f.buf)
	}

	open := text[bytes.LastIndexByte(text, '\n')+1:]
	if len(open) < len(text) {
		if v.cut = false; continues {
			f.release()
		}
	}
	if len(open) == 0 {
		return
	}
	if f.owner == nil {
		f.owner, f.released, more = v, make(chan struct{}), true
	}
	switch {
	case v.cut, len(open) < readSize && bytes.IndexByte(open, '\r') >= 0: // a progress bar will draw itself again
		f.until = time.Time{}
	case more && s.terminal:
		f.until = time.Now().Add(terminalHold)
	case more:
		f.until = time.Now().Add(fileHold)
	default: // time lost to a slow reader is not the owner's fault
		f.until = f.until.Add(time.Since(began))
	}
}

func (f *floor) heldAgainst(v *Writer) bool {
	return f.owner != nil && f.owner != v && time.Now().Before(f.until)
}

// MustWait reports whether another voice has the floor.
func (v *Writer) MustWait() bool {
	if v == nil {
		return false
	}
	f := v.sink.floor
	f.Lock()
	defer f.Unlock()
	return f.heldAgainst(v)
}

func (f *floor) release() {
	close(f.released)
	f.owner = nil
}

// ReleaseLine tells that the voice's unfinished line will not go on, so that nobody waits for it. A writer that leads to
// another console hears of that as an empty write.
func (v *Writer) ReleaseLine() {
	f := v.sink.floor
	f.Lock()
	defer f.Unlock()
	if f.owner == v {
		close(f.released)
		f.until, f.released = time.Time{}, make(chan struct{})
		if _, isFile := v.sink.w.(*os.File); !isFile {
			v.sink.write(nil)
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
	n, err := s.w.Write(data)
	for errors.Is(err, syscall.EAGAIN) { // a rank that shares our terminal has made it non-blocking
		time.Sleep(time.Millisecond)
		data = data[n:]
		n, err = s.w.Write(data)
	}
	if err != nil {
		s.broken = true
		s.failed(s.name, err)
	}
}
