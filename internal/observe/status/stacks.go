package status

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/lazy"
)

// Stacks lists the ranks' stacks, with equal ones merged and the rarest first. An empty line precedes each.
func (s Status) Stacks() (lines []string) {
	groups := groupBy(s.Ranks, func(r Rank) string { return r.Role + "\t" + state(r) + r.Stack })
	slices.SortStableFunc(groups, func(a, b []Rank) int { return len(a) - len(b) })
	for _, alike := range groups {
		place := hosts(alike)
		if len(alike) == 1 && alike[0].PID != 0 {
			place += fmt.Sprintf(", pid %d", alike[0].PID)
		}
		lines = append(lines, "", fmt.Sprintf("%s (%s), %s", ranksOf(alike).NamedIn(alike[0].Role), place, state(alike[0])))
		for line := range strings.Lines(alike[0].Stack) {
			lines = append(lines, "  "+printable.Line(strings.TrimSuffix(line, "\n")))
		}
	}
	return lines
}

// The rest of this file brings the stacks of each runtime to one form, without the addresses, ids and times that
// would keep equal ones apart.

type frame struct{ function, place string }

// thread has its innermost frame first.
type thread []frame

const (
	mostFrames  = 40
	mostThreads = 20
)

// trimmed keeps the program's own frames, and the one call that it is in.
func (t thread) trimmed(ours func(frame) bool) thread {
	if first := slices.IndexFunc(t, func(f frame) bool { return !ours(f) }); first >= 0 {
		for t = t[max(0, first-1):]; ours(t[len(t)-1]); {
			t = t[:len(t)-1]
		}
	}
	return t[:min(len(t), mostFrames)]
}

// format leaves out the threads that only muster or the runtime has frames in, and merges equal ones.
func format(threads []thread, ours func(frame) bool) string {
	var texts []string
	counts := map[string]int{}
	for i, t := range threads {
		if i > 0 && !slices.ContainsFunc(t, func(f frame) bool { return !ours(f) }) {
			continue
		}
		var text strings.Builder
		table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
		for _, f := range t.trimmed(ours) {
			fmt.Fprintf(table, "  %.200s\t%.300s\n", printable.Line(f.function), printable.Line(f.place))
		}
		table.Flush()
		counts[text.String()]++
		if counts[text.String()] == 1 {
			texts = append(texts, text.String())
		}
	}
	if len(texts) == 0 {
		return ""
	}
	slices.Sort(texts[1:])
	stack := "main thread, innermost call first:\n" + texts[0]
	for _, text := range texts[1:min(len(texts), mostThreads)] {
		stack += count(counts[text], "other thread") + ":\n" + text
	}
	return stack
}

var musterPythonFile = lazy.Regexp(`(^|/)muster/((_pool|_group|torch|mindspore)/)?\w+\.py:|/muster-hook/`)

// inMusterPython takes in the line that starts a worker, which has no file.
func inMusterPython(f frame) bool {
	return musterPythonFile().MatchString(f.place) || f.place == "<string>:1"
}

// FromFaulthandler reads what Python's faulthandler writes, the main thread last.
func FromFaulthandler(dump string) string { return format(faulthandlerThreads(dump), inMusterPython) }

func faulthandlerThreads(dump string) (threads []thread) {
	for line := range strings.Lines(dump) {
		rest, isFrame := strings.CutPrefix(strings.TrimSpace(line), `File "`)
		if strings.Contains(line, "most recent call first") {
			threads = append(threads, nil)
		} else if isFrame && threads != nil {
			file, rest, _ := strings.Cut(rest, `", line `)
			number, function, _ := strings.Cut(rest, " in ")
			threads[len(threads)-1] = append(threads[len(threads)-1], frame{function, file + ":" + number})
		}
	}
	slices.Reverse(threads)
	return threads
}

// FromPySpy reads the output of `py-spy dump --json`.
func FromPySpy(dump []byte) (string, error) {
	type spied struct {
		Name   string `json:"thread_name"`
		Frames []struct {
			Name, Filename string
			Line           int
		}
	}
	var all []spied
	if err := json.Unmarshal(dump, &all); err != nil {
		return "", err
	}
	var threads []thread
	for _, s := range all {
		var t thread
		for _, f := range s.Frames {
			t = append(t, frame{f.Name, fmt.Sprintf("%s:%d", f.Filename, f.Line)})
		}
		threads = append(threads, t)
		if s.Name == "MainThread" || len(t) > 0 && t[len(t)-1].function == "<module>" {
			threads[0], threads[len(threads)-1] = t, threads[0]
		}
	}
	return format(threads, inMusterPython), nil
}

// FromGo reads what runtime.Stack writes.
func FromGo(dump string) string {
	var threads []thread
	for block := range strings.SplitSeq(dump, "\n\n") {
		lines := strings.Split(strings.TrimSpace(block), "\n")
		var t thread
		for i := 1; i+1 < len(lines) && !strings.HasPrefix(lines[i], "created by "); i++ {
			if call := strings.LastIndexByte(lines[i], '('); call > 0 && strings.HasPrefix(lines[i+1], "\t") {
				place, _, _ := strings.Cut(strings.TrimSpace(lines[i+1]), " +0x")
				t = append(t, frame{lines[i][:call], place})
			}
		}
		threads = append(threads, t)
		if strings.HasPrefix(block, "goroutine 1 ") {
			threads[0], threads[len(threads)-1] = t, threads[0]
		}
	}
	const module = "github.com/muster/muster"
	return format(threads, func(f frame) bool {
		root, _, hasPath := strings.Cut(f.function, "/")
		standard := !strings.HasPrefix(f.function, "main.") && (!hasPath || !strings.Contains(root, "."))
		return standard || strings.HasPrefix(f.function, module+".") || strings.HasPrefix(f.function, module+"/internal/") ||
			strings.HasPrefix(f.function, "golang.org/x/sys/")
	})
}
