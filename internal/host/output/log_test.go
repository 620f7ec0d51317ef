package output

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// A FIFO without a reader blocks in open, as a file on a hung mount does.
func TestALogThatBlocksHoldsUpOnlyAWriterWhoIsFarAhead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "log")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	log := NewLog(path, func(err error) { t.Error(err) })
	text := bytes.Repeat([]byte("12345678"), maxUnwritten/8)
	log.Write(text)

	const more = 20
	go func() {
		for range more {
			log.Write(text)
		}
		log.Close()
	}()
	reader, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	piece := make([]byte, len(text))
	for i := range 1 + more {
		if _, err := io.ReadFull(reader, piece); err != nil || !bytes.Equal(piece, text) {
			t.Fatalf("piece %d is damaged: %v", i, err)
		}
		log.mu.Lock()
		if held := len(log.unwritten); held > maxUnwritten {
			t.Errorf("the log holds %d bytes", held)
		}
		log.mu.Unlock()
	}
	if n, err := reader.Read(piece); err != io.EOF {
		t.Errorf("%d bytes too many: %v", n, err)
	}
}

func TestALogThatCannotBeMadeSaysSoOnceAndHoldsNobodyUp(t *testing.T) {
	var failures []error
	log := NewLog("/dev/null/folder/log", func(err error) { failures = append(failures, err) })
	for range 4 {
		log.Write(make([]byte, maxUnwritten))
	}
	log.Close()
	if len(failures) != 1 || !strings.Contains(failures[0].Error(), "not a directory") {
		t.Errorf("got %v", failures)
	}
}
