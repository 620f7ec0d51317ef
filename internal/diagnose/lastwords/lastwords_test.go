package lastwords_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/host/output"
)

const (
	uncaught = lastwords.PythonTraceback + "\n  File \"train.py\", line 9, in <module>\n    main()\n"
	caught   = lastwords.PythonTraceback + "\n  File \"train.py\", line 5, in step\n"
	shutdown = "[rank1]:[W1227 11:15:22.004 ProcessGroupNCCL.cpp:1524] Warning: destroy_process_group() was not called\n" +
		"Exception ignored in: <function Loader.__del__ at 0x7f29>\n" + caught + "muster.RankDied: lost rank 9, which has left\n" +
		"closing: CUDA error: driver shutting down\nFatal Python error: Aborted\n"
)

var kinds = []string{lastwords.Own: "own", lastwords.Victim: "victim", lastwords.Waiter: "waiter"}

func read(t testing.TB, name string) string {
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

type scenario struct{ name, stderr, want string }

func scenarios(t testing.TB) (all []scenario) {
	repeated := regexp.MustCompile(`(?m)^\{(\d+) times\} (.*\n)`)
	controls := strings.NewReplacer(`\e`, "\x1b", `\r`, "\r", `\a`, "\a")
	for _, file := range []string{"python.txt", "native.txt"} {
		for _, text := range strings.Split(read(t, file), "\n== ")[1:] {
			name, text, _ := strings.Cut(text, "\n")
			stderr, want, _ := strings.Cut(text, "\n-> ")
			stderr = repeated.ReplaceAllStringFunc(stderr+"\n", func(line string) string {
				match := repeated.FindStringSubmatch(line)
				count, _ := strconv.Atoi(match[1])
				return strings.Repeat(match[2], count)
			})
			all = append(all, scenario{name, controls.Replace(stderr), strings.TrimSpace(want)})
		}
	}
	return all
}

// relay passes stderr through a Tail, in pieces of random sizes, and reads it now and then on the way.
func relay(t testing.TB, stderr string, seed uint64) (tail string, crashed bool) {
	var tap output.Tail
	random := rand.New(rand.NewPCG(seed, 0))
	for largest := 1 << (seed % 18); stderr != ""; {
		size := min(len(stderr), 1+random.IntN(largest))
		tap.Write([]byte(stderr[:size]))
		stderr = stderr[size:]
		if random.IntN(len(stderr)+1) < 4 {
			tap.Read()
		}
	}
	tail, began := tap.Read()
	if len(tail) > lastwords.MaxTail {
		t.Errorf("a tail of %d bytes", len(tail))
	}
	return tail, !began.IsZero()
}

func describe(tail string, crashed bool) string {
	kind := kinds[lastwords.Classify(tail)]
	if crashed {
		kind += " crash"
	}
	return fmt.Sprintf("%s: %s\n%s", kind, lastwords.Gist(tail), strings.Join(lastwords.Of(tail), "\n"))
}

func TestScenarios(t *testing.T) {
	for _, s := range scenarios(t) {
		t.Run(s.name, func(t *testing.T) {
			for seed := range uint64(18) {
				tail, crashed := relay(t, s.stderr, seed)
				for _, text := range []string{s.stderr, tail} {
					if got := describe(text, crashed); got != s.want {
						t.Fatalf("seed %d, %d bytes:\n%s\nwant:\n%s", seed, len(text), got, s.want)
					}
				}
				if len(s.stderr) <= lastwords.MaxTail && tail != s.stderr || !strings.HasSuffix(s.stderr, tail[len(tail)*3/4:]) {
					t.Fatalf("seed %d: the tail is not the end of stderr:\n%s", seed, tail)
				}
			}
		})
	}
}

func TestWordings(t *testing.T) {
	for line := range strings.Lines(read(t, "wordings.txt")) {
		want, message, found := strings.Cut(strings.ReplaceAll(line, `\n`, "\n"), ": ")
		if !found || line[0] == '#' {
			continue
		}
		flooded, _ := relay(t, uncaught+message+strings.Repeat(shutdown, 60), uint64(len(line)))
		texts := []string{caught + message, uncaught + message + shutdown, flooded}
		if strings.Count(message, "\n") == 1 {
			texts = append(texts, message)
		}
		for i, text := range texts {
			got := kinds[lastwords.Classify(text)]
			for _, rank := range lastwords.Awaited(text) {
				got += fmt.Sprint(" ", rank)
			}
			if got != want {
				t.Errorf("got %s, in form %d of %s", got, i, line)
			}
		}
	}
}

func TestALongExceptionKeepsItsTypeAndFirstLine(t *testing.T) {
	for _, rest := range []string{strings.Repeat("é", 1<<19), strings.Repeat("\nrow 7 is bad", 5000), strings.Repeat("\nx", 100), "\rover"} {
		message := "ValueError: bad rows" + rest
		relayed, crashed := relay(t, uncaught+message+"\n"+shutdown, 15)
		for form, text := range map[string]string{
			"stderr": relayed, "a task's error": caught + message, "an error file": lastwords.Shorten(caught + message + "\n"),
		} {
			if gist := lastwords.Gist(text); !crashed || !strings.HasPrefix(gist, "ValueError: bad rows") {
				t.Errorf("%s of %d bytes: got %q", form, len(message), gist)
			}
		}
		if short := lastwords.Shorten(caught + message); len(short) > lastwords.MaxTail {
			t.Errorf("shortened to %d bytes", len(short))
		}
	}
}

func TestWhenTheCrashBegan(t *testing.T) {
	const timeout = "[E210 02:06:33.39 ProcessGroupNCCL.cpp:629] Watchdog caught collective operation timeout\n"
	const thrown = "terminate called after throwing an instance of 'c10::Error'\n"
	lines := strings.Repeat("line\n", 100)
	for _, c := range []struct {
		name, first string
		pause       time.Duration
		second      string
		want        string // which of the two began the crash
	}{
		{"exit hooks", uncaught + "KeyError\n", 30 * time.Second, lines + shutdown, "first"},
		{"output for longer than exit hooks take", uncaught + "KeyError\n", time.Hour, lines, "neither"},
		{"a watchdog ends a shutdown that hangs", uncaught + "KeyError\n", time.Hour, timeout + thrown, "first"},
		{"another exception", uncaught + "KeyError\n", time.Second, uncaught + "ValueError\n", "second"},
		{"an abort soon after", caught + "KeyError\n", time.Second, "Fatal Python error: Aborted\n", "first"},
		{"an abort much later", caught + "KeyError\n", time.Hour, "Fatal Python error: Aborted\n", "second"},
		{"a watchdog throws what it logged", timeout, time.Minute, thrown, "first"},
	} {
		var scanner lastwords.Scanner
		start := time.Unix(1000, 0)
		times := map[string]time.Time{"first": start, "second": start.Add(c.pause)}
		scanner.Scan(c.first, times["first"])
		scanner.Scan(c.second, times["second"])
		if began, _ := scanner.Crash(); !began.Equal(times[c.want]) {
			t.Errorf("%s: it began at %v, want %s", c.name, began, c.want)
		}
	}
}

func TestTheExitStatusTellsExitHooksFromWork(t *testing.T) {
	for status, want := range map[int]string{1: "KeyError", 134: "KeyError", 3: "line", 137: "line"} {
		var tap output.Tail
		tap.Write([]byte(uncaught + "KeyError\n" + strings.Repeat("line\n", 100)))
		tap.Exited(status)
		if tail, crashed := tap.Read(); lastwords.Gist(tail) != want || crashed.IsZero() != (want == "line") {
			t.Errorf("status %d: got %q, crashed at %v", status, lastwords.Gist(tail), crashed)
		}
	}
}

func FuzzLastWords(f *testing.F) {
	for i, s := range scenarios(f) {
		f.Add(s.stderr[:min(len(s.stderr), 2000)], uint64(i))
	}
	f.Fuzz(func(t *testing.T, text string, seed uint64) {
		words := lastwords.Of(text)
		if len(words) > 8 || slices.Contains(words, "") || strings.ContainsFunc(strings.Join(words, ""), unicode.IsControl) {
			t.Errorf("got %q", words)
		}
		lastwords.Awaited(text)
		text += "\n"
		if tail, _ := relay(t, text, seed); describe(tail, false) != describe(text, false) {
			t.Errorf("in pieces:\n%s\nwhole:\n%s", describe(tail, false), describe(text, false))
		}
	})
}

func TestATailsMemoryIsBounded(t *testing.T) {
	live := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	var tap output.Tail
	before := live()
	for _, flood := range []string{"x", "a line\n", "\nDuring handling of the above exception, another exception occurred:\n\n" + caught + "KeyError\n"} {
		tap.Write([]byte(uncaught + "ValueError: " + strings.Repeat(flood, 2<<20/len(flood))))
	}
	if grown := live() - before; grown > 512<<10 {
		t.Errorf("it holds %d bytes", grown)
	}
	runtime.KeepAlive(&tap)
}
