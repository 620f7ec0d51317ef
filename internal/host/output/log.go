package output

import (
	"os"
	"path/filepath"
	"sync"
)

// Log is a tap that keeps everything in a file.
type Log struct {
	file   *os.File
	failed func(error)
	once   sync.Once
}

// NewLog creates the file, and its folders for this user alone. failed hears of the first write that fails; later ones
// are still tried, since a full disk may get room again.
func NewLog(path string, failed func(error)) (*Log, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return nil, err
	}
	return &Log{file: file, failed: failed}, nil
}

func (l *Log) Write(text []byte) (int, error) {
	n, err := l.file.Write(text)
	l.check(err)
	return n, err
}

// Close is where a network file system may tell of a failed write.
func (l *Log) Close() { l.check(l.file.Close()) }

func (l *Log) check(err error) {
	if err != nil {
		l.once.Do(func() { l.failed(err) })
	}
}
