package output

import (
	"bytes"
	"sync"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
)

const (
	tailSize = 16 << 10
	// aftermath: a native crash this soon after a traceback is part of the same failure.
	aftermath = 10 * time.Second
)

// Tail is a tap that keeps the end of a stream, and notes when the last crash report in it began.
type Tail struct {
	// OnCrash, if set, is called from Write when a crash report begins.
	OnCrash func()

	mu      sync.Mutex
	data    []byte
	crashed time.Time
}

func (t *Tail) Write(text []byte) (int, error) {
	t.mu.Lock()
	old := len(t.data)
	t.data = append(t.data, text...)
	marker := beginsCrash(t.data, old)
	crashed := marker == lastwords.PythonTraceback || marker != "" && time.Since(t.crashed) > aftermath
	if crashed {
		t.crashed = time.Now()
	}
	if len(t.data) > 2*tailSize {
		t.data = t.data[:copy(t.data, t.data[len(t.data)-tailSize-1:])]
	}
	t.mu.Unlock()
	if crashed && t.OnCrash != nil {
		t.OnCrash()
	}
	return len(text), nil
}

// beginsCrash returns a marker that ends after old, the length of what has been searched before.
func beginsCrash(data []byte, old int) string {
	for _, marker := range lastwords.CrashMarkers {
		if marker != lastwords.PythonTraceback { // torch puts a label before Python's
			if old < len(marker) && bytes.HasPrefix(data, []byte(marker)) {
				return marker
			}
			marker = "\n" + marker
		}
		if bytes.Contains(data[max(0, old-len(marker)+1):], []byte(marker)) {
			return marker
		}
	}
	return ""
}

// Read returns the tail, and when its crash report began if it ends with one.
func (t *Tail) Read() (tail string, crashed time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	data := t.data
	if len(data) > tailSize {
		data = data[len(data)-tailSize:]
		if _, whole, found := bytes.Cut(data, []byte("\n")); found && len(whole) > 0 {
			data = whole
		}
	}
	if tail = string(data); !t.crashed.IsZero() && lastwords.EndsInCrash(tail) {
		crashed = t.crashed
	}
	return tail, crashed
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
