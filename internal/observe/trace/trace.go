// Package trace writes a timeline in the JSON format that Perfetto and chrome://tracing open.
package trace

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"
)

const (
	// maxEvents keeps the file to a size that Perfetto can still open.
	maxEvents = 2_000_000
	// backlog events may wait for a slow file. Further ones are dropped.
	backlog = 1 << 16
	// closeTimeout is how long Close waits for it.
	closeTimeout = 2 * time.Second
)

// Job is the track for what concerns no single rank. The others are the ranks' numbers.
const Job = -1

type event struct {
	Name     string         `json:"name"`
	Category string         `json:"cat,omitempty"`
	Phase    string         `json:"ph"`
	At       int64          `json:"ts"`
	Duration int64          `json:"dur,omitempty"`
	Process  int            `json:"pid"`
	Thread   int            `json:"tid"`
	Args     map[string]any `json:"args,omitempty"`
}

// Writer is for one goroutine, which it makes wait for the file only in Close. A nil Writer does nothing.
type Writer struct {
	path           string
	origin         time.Time
	events         chan event
	done           chan error
	taken, dropped int
}

// Create returns at once, and starts a file whose time 0 is origin. If that cannot be opened, failed hears of it, on
// another goroutine.
func Create(path, title string, origin time.Time, failed func(error)) *Writer {
	w := &Writer{path: path, origin: origin, events: make(chan event, backlog), done: make(chan error, 1)}
	go func() {
		// os.Create would also open for reading, and so hide that a FIFO has no reader.
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o666)
		if err != nil {
			w.done <- err
			failed(err)
			return
		}
		w.done <- errors.Join(w.write(file), file.Close())
	}()
	w.add(Job, event{Name: "process_name", Phase: "M", Args: map[string]any{"name": title}})
	w.Track(Job, "job")
	return w
}

// write flushes whenever it has caught up, since the format may lack its end: the trace of a killed job still opens.
func (w *Writer) write(file *os.File) error {
	out, separator := bufio.NewWriter(file), "[\n"
	for e := range w.events {
		line, _ := json.Marshal(e)
		out.WriteString(separator)
		out.Write(line)
		separator = ",\n"
		if len(w.events) == 0 {
			out.Flush()
		}
	}
	out.WriteString("\n]\n")
	return out.Flush()
}

func (w *Writer) add(track int, e event) {
	e.Process, e.Thread = 1, track+3 // Perfetto gives 0, and the process's own id, a meaning
	if w.taken < maxEvents && len(w.events) < backlog {
		w.taken++
		w.events <- e
	} else {
		w.dropped++
	}
}

// Track names a track.
func (w *Writer) Track(track int, name string) {
	if w != nil {
		w.add(track, event{Name: "thread_name", Phase: "M", Args: map[string]any{"name": name}})
	}
}

// Span records something that began then and ends now.
func (w *Writer) Span(track int, category, name string, began time.Time) {
	if w != nil {
		w.SpanUntil(track, category, name, began, time.Now())
	}
}

// SpanUntil records something that has ended already.
func (w *Writer) SpanUntil(track int, category, name string, began, ended time.Time) {
	if w != nil {
		at := began.Sub(w.origin).Microseconds()
		w.add(track, event{Name: name, Category: category, Phase: "X", At: at, Duration: max(1, ended.Sub(began).Microseconds())})
	}
}

// Mark records a moment, with lines of text.
func (w *Writer) Mark(track int, name string, lines []string) {
	if w != nil {
		w.add(track, event{Name: name, Phase: "i", At: time.Since(w.origin).Microseconds(), Args: map[string]any{"lines": lines}})
	}
}

// Close ends the file, and says if it is not whole.
func (w *Writer) Close() error {
	if w == nil {
		return nil
	}
	close(w.events)
	select {
	case err := <-w.done:
		if err != nil || w.dropped == 0 {
			return err
		}
		return fmt.Errorf("%d events were left out, as there were too many", w.dropped)
	case <-time.After(closeTimeout):
		return fmt.Errorf("writing %s still blocked %s after the job had ended", w.path, closeTimeout)
	}
}
