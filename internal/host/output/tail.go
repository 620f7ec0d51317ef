package output

import (
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
)

// Tail is a tap that keeps the end of a stream, and the crash report that explains it, however much follows that.
type Tail struct {
	// OnCrash, if set, is called from Write when a crash report begins.
	OnCrash func()

	mu      sync.Mutex
	end     []byte
	scanner lastwords.Scanner
}

func (t *Tail) Write(text []byte) (int, error) {
	const keep = lastwords.MaxTail + 1 // the byte more shows that the start is missing
	now := time.Now()
	t.mu.Lock()
	before, _ := t.scanner.Crash()
	for piece := range slices.Chunk(text, keep) { // the scanner holds on to some pieces
		t.scanner.Scan(string(piece), now)
	}
	if len(t.end) > 2*keep {
		t.end = t.end[:copy(t.end, t.end[len(t.end)-keep:])]
	}
	t.end = append(t.end, text[max(0, len(text)-keep):]...)
	began, _ := t.scanner.Crash()
	t.mu.Unlock()
	if began.After(before) && t.OnCrash != nil {
		t.OnCrash()
	}
	return len(text), nil
}

// Exited takes the status, as a shell shows it, of a process that has ended by itself. Python ends with 1 after an
// uncaught exception, with 120 if it then cannot flush, or by a signal if it crashes on the way out. After any other
// status, a traceback that many lines followed had been handled, and those lines were not an exit hook's.
func (t *Tail) Exited(status int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if status != 1 && status < 120 || status == 128+int(syscall.SIGKILL) {
		t.scanner.Caught()
	}
}

// Read returns at most 16 KiB from the end of the stream, and when its crash report began if it ends in a crash.
// If the report is no longer in that end, its last words come first.
func (t *Tail) Read() (tail string, crashed time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	crashed, _ = t.scanner.Crash()
	return t.scanner.Excerpt(string(t.end)), crashed
}

// Activity is a tap that notes when its streams last had something to say.
type Activity struct {
	mu   sync.Mutex
	last time.Time
}

func (a *Activity) Write(text []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.last = time.Now()
	return len(text), nil
}

// Last is zero if nothing was written.
func (a *Activity) Last() time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.last
}
