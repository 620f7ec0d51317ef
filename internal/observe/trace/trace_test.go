package trace

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func fifo(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "trace")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAFileThatBlocksHoldsNobodyUp(t *testing.T) {
	for _, blocksIn := range []string{"open", "write"} {
		t.Run(blocksIn, func(t *testing.T) {
			t.Parallel()
			path := fifo(t)
			if blocksIn == "write" {
				idle, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
				if err != nil {
					t.Fatal(err)
				}
				defer idle.Close()
			}
			w := Create(path, "job", time.Now(), func(err error) { t.Error(err) })
			for range 2 * backlog {
				w.Mark(0, "event", nil)
			}
			if err := w.Close(); err == nil || !strings.Contains(err.Error(), path) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestAReaderThatComesLateGetsAll(t *testing.T) {
	path := fifo(t)
	w := Create(path, "job", time.Now(), func(err error) { t.Error(err) })
	w.Mark(0, "last", nil)
	go w.Close()
	text, _ := os.ReadFile(path)
	var events []event
	if err := json.Unmarshal(text, &events); err != nil || len(events) != 3 || events[2].Name != "last" {
		t.Errorf("%v: %s", err, text)
	}
}

func TestAFileThatCannotBeMadeIsReportedBeforeTheEnd(t *testing.T) {
	failure := make(chan error)
	w := Create("/dev/null/trace", "job", time.Now(), func(err error) { failure <- err })
	if early, late := <-failure, w.Close(); early != late {
		t.Errorf("got %v, then %v", early, late)
	}
}
