package framework

import (
	"encoding/json"
	"os"
	"syscall"
	"testing"
	"unicode/utf8"
)

// FuzzRecordedError reads any text as torch's error file, and then as the traceback in one.
func FuzzRecordedError(f *testing.F) {
	f.Add(`{"message":{"message":"boom","extraInfo":{"py_callstack":"Traceback\n  boom","timestamp":"1"}}}`)
	f.Add(`{"message":"as older versions wrote it"}`)
	f.Add(`{"message":{"extraInfo":{"py_callstack":"cut`)
	r := Rank{Scratch: f.TempDir()}
	f.Fuzz(func(t *testing.T, text string) {
		os.WriteFile(r.errorFile(), []byte(text), 0o600)
		if traceback, at := r.recordedError(); traceback != "" && (at.IsZero() || !utf8.ValidString(traceback)) {
			t.Errorf("%q gave %q at %v", text, traceback, at)
		}
		quoted, _ := json.Marshal(text)
		os.WriteFile(r.errorFile(), []byte(`{"message":{"extraInfo":{"py_callstack":`+string(quoted)+`}}}`), 0o600)
		if traceback, _ := r.recordedError(); traceback != text && utf8.ValidString(text) && len(quoted) < 1<<19 {
			t.Errorf("%q came back as %q", text, traceback)
		}
	})
}

func TestAnErrorFileThatIsAPipeIsNotWaitedFor(t *testing.T) {
	r := Rank{Scratch: t.TempDir()}
	if err := syscall.Mkfifo(r.errorFile(), 0o600); err != nil {
		t.Fatal(err)
	}
	if traceback, _ := r.recordedError(); traceback != "" {
		t.Errorf("got %q", traceback)
	}
}
