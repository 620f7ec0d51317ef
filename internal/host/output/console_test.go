package output

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestUnfinishedLines(t *testing.T) {
	type write struct {
		at   time.Duration
		rank int
		text string
	}
	for name, c := range map[string]struct {
		writes []write
		want   string
	}{
		"others wait for the end of a line": {
			[]write{{0, 0, "a"}, {1, 1, "b\n"}, {fileHold - 1, 0, "a\n"}}, "[0] aa\n[1] b\n",
		},
		"but not for ever": {
			[]write{{0, 0, "a"}, {1, 1, "b\n"}, {fileHold / 2, 0, "a"}, {fileHold + 1, 0, "a\n"}}, "[0] aa\n[1] b\n[0] a\n",
		},
		"nor twice for one line": {
			[]write{{0, 0, "."}, {1, 1, "b\n"}, {fileHold + 1, 0, "."}, {fileHold + 2, 1, "c\n"}, {fileHold + 3, 0, "."}},
			"[0] .\n[1] b\n[0] .\n[1] c\n[0] .",
		},
		"nor for a progress bar": {
			[]write{{0, 0, "\r1%"}, {1, 0, "\r2%"}, {2, 1, "b\n"}, {3, 0, "\r3%"}}, "[0] \r1%\r2%\n[1] b\n[0] \r3%",
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			console := NewConsole(&out, &out, Traits{Same: true}, nil)
			ranks := []*Writer{console.Out.Labelled("0", 0), console.Err.Labelled("1", 1)}
			var writers sync.WaitGroup
			for _, w := range c.writes {
				writers.Go(func() { time.Sleep(w.at); ranks[w.rank].Write([]byte(w.text)) })
			}
			writers.Wait()
			if out.String() != c.want {
				t.Errorf("%s: got %q, want %q", name, out.String(), c.want)
			}
		})
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errors.New("full") }

func TestAFailedSinkIsReportedOnce(t *testing.T) {
	var stderr strings.Builder
	var failed []string
	console := NewConsole(fullDisk{}, &stderr, Traits{}, func(name string, _ error) { failed = append(failed, name) })
	for range 2 {
		console.Out.Plain().Write([]byte("lost\n"))
	}
	console.Say("still here")
	if len(failed) != 1 || failed[0] != "stdout" || stderr.String() != "muster: still here\n" {
		t.Errorf("failures %v, stderr %q", failed, stderr.String())
	}
}

func TestTailSeesACrashHoweverItIsSplit(t *testing.T) {
	for text, crashes := range map[string]int{
		"noise\n[rank1]: Traceback (most recent call last):\n  File \"x\"\nValueError\n": 1,
		"panic: oh no\n\ngoroutine 1 [running]:\n":                                       1,
		"no need to panic: all is well\n":                                                0,
	} {
		for piece := 1; piece <= len(text); piece++ {
			seen := 0
			tail := Tail{OnCrash: func() { seen++ }}
			for at := 0; at < len(text); at += piece {
				tail.Write([]byte(text[at:min(at+piece, len(text))]))
			}
			if got, crashed := tail.Read(); got != text || seen != crashes || crashed.IsZero() != (crashes == 0) {
				t.Fatalf("%q in pieces of %d: %d crashes", text, piece, seen)
			}
		}
	}
}

func BenchmarkTail(b *testing.B) {
	text := []byte(strings.Repeat("2026-01-02 03:04:05 INFO trainer: step 1200, loss 0.31415, 5120 tokens/s, lr 3e-4\n", 400))
	var tail Tail
	b.SetBytes(int64(len(text)))
	for b.Loop() {
		tail.Write(text)
	}
}
