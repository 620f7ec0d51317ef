package output

import (
	"os"
	"path/filepath"
	"sync"
)

// maxUnwritten bytes may wait for a slow file. Past that, the process that prints them waits too.
const maxUnwritten = 256 << 10

// Log is a tap that keeps everything in a file. Only its own goroutine touches the file, which may be on a hung mount.
type Log struct {
	done chan struct{}

	mu        sync.Mutex
	changed   sync.Cond
	unwritten []byte
	closed    bool
}

// NewLog returns at once. The file is created, with its folders for this user alone, in the background. failed hears
// of the first error, before Close returns. Later writes are still tried, since a full disk may get room again.
func NewLog(path string, failed func(error)) *Log {
	l := &Log{done: make(chan struct{})}
	l.changed.L = &l.mu
	go l.run(path, failed)
	return l
}

func (l *Log) run(path string, failed func(error)) {
	defer close(l.done)
	var first sync.Once
	check := func(err error) {
		if err != nil {
			first.Do(func() { failed(err) })
		}
	}
	check(os.MkdirAll(filepath.Dir(path), 0o700))
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	check(err) // a nil file refuses every write, so the text is dropped
	for text := l.take(); len(text) > 0; text = l.take() {
		_, err := file.Write(text)
		check(err)
	}
	check(file.Close()) // a network file system may report a failed write only now
}

// take waits for text. It returns none once the log is closed and all is written.
func (l *Log) take() (text []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.unwritten) == 0 && !l.closed {
		l.changed.Wait()
	}
	text, l.unwritten = l.unwritten, nil
	l.changed.Broadcast()
	return text
}

func (l *Log) Write(text []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.unwritten) >= maxUnwritten {
		l.changed.Wait()
	}
	l.unwritten = append(l.unwritten, text...)
	l.changed.Broadcast()
	return len(text), nil
}

// Close follows the last Write, and waits for as long as the file takes. It holds no lock meanwhile, so a caller may
// run it on another goroutine and give up on it.
func (l *Log) Close() {
	l.mu.Lock()
	l.closed = true
	l.changed.Broadcast()
	l.mu.Unlock()
	<-l.done
}
