// Package lastwords reads a process's stderr, or the text of an error: what went wrong, and whose fault it may be.
//
// A Scanner (scanner.go) finds the reports in a text, such as tracebacks (python.go) and panics (native.go), and picks the
// one that ended the process (report.go). Its wording tells a process that failed by itself from one that lost a peer or
// waited for one (kind.go). The files in testdata hold the shapes that are known.
package lastwords

import (
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/diagnose/printable"
)

const (
	// MaxTail is the most bytes that Excerpt and Shorten return.
	MaxTail = 16 << 10

	maxWords = 8   // lines; with the rest of a verdict they stay within 12
	maxWidth = 300 // characters of a line that are shown
)

// Of picks the lines of a stderr tail that say what went wrong: 8 at most, and safe for a terminal.
func Of(tail string) []string { return summarize(tail).lines }

// Gist is the one line of the last words that names the error.
func Gist(tail string) string { return summarize(tail).gist() }

// Classify judges the last words of a process, or the text of an error.
func Classify(tail string) Kind { return summarize(tail).kind }

// Shorten cuts the text of an error down to MaxTail, in such a way that its last words stay the same.
func Shorten(text string) string {
	scanner := Scanner{errorText: true}
	scanner.Scan(text, time.Time{})
	return scanner.Excerpt(text)
}

// Excerpt returns at most MaxTail bytes that have the same last words as all that was scanned, given the end of that.
// Usually this is just the end. Otherwise the last words are put before it, with a separator.
func (s *Scanner) Excerpt(end string) string {
	want, end := s.summary(), lastBytes(end, MaxTail)
	for part := end; ; part = lastBytes(part, len(part)/2) {
		if got := summarize(part); got.kind == want.kind && slices.Equal(got.lines, want.lines) {
			return part
		}
		// Without a crash, a shorter end may do: it leaves out a traceback that only looks fatal.
		if _, crashed := s.Crash(); crashed || part == "" {
			break
		}
	}
	head := strings.Join(want.lines, "\n") + separators[want.kind]
	return head + lastBytes(end, MaxTail-len(head))
}

// separators carry the Kind, since the lines that decided it need not be among those shown.
var separators = [...]string{
	Own:    "\n[above: the last words; below: the end of the text]\n",
	Victim: "\n[above: the last words, of a lost peer; below: the end of the text]\n",
	Waiter: "\n[above: the last words, of a timeout; below: the end of the text]\n",
}

// lastBytes returns at most size bytes from the end of a text, starting with a whole line if there is one.
func lastBytes(text string, size int) string {
	if len(text) <= size {
		return text
	}
	text = text[len(text)-size:]
	if _, whole, _ := strings.Cut(text, "\n"); whole != "" {
		return whole
	}
	return strings.ToValidUTF8(text, "")
}

// summary is what a text comes down to.
type summary struct {
	lines []string
	kind  Kind
}

func summarize(text string) summary {
	for kind, separator := range separators {
		if head, _, found := strings.Cut(text, separator); found && strings.Count(head, "\n") < maxWords {
			return summary{shown(strings.Split(head, "\n")), Kind(kind)}
		}
	}
	// A stream ends its lines. A task's error is a traceback and nothing else.
	scanner := Scanner{errorText: strings.HasPrefix(text, PythonTraceback) && !strings.HasSuffix(text, "\n")}
	scanner.Scan(text, time.Time{})
	return scanner.summary()
}

func (s summary) gist() string {
	afterFrame := s.lines[slices.IndexFunc(s.lines, isFrame)+1:]
	lines := slices.Concat(afterFrame, s.lines)
	for i, line := range lines {
		next := lines[min(i+1, len(lines)-1)]
		if what, found := strings.CutPrefix(next, "  what():"); found && strings.HasPrefix(line, terminateCalled) {
			return strings.TrimSpace(what)
		}
		if isRustPanic(line) && strings.HasSuffix(line, ":") && next != line {
			return line + " " + next
		}
		if line[0] != ' ' {
			return line
		}
	}
	return "no message"
}

// shown makes lines fit for a verdict.
func shown(lines []string) []string {
	var result []string
	for _, line := range lines {
		line = strings.TrimRight(printable.Line(line), " ")
		if runes := []rune(line); len(runes) > maxWidth {
			line = string(runes[:maxWidth]) + "..."
		}
		if line != "" {
			result = append(result, line)
		}
	}
	if len(result) > maxWords {
		return slices.Concat(result[:maxWords-3], []string{"..."}, result[len(result)-2:])
	}
	return result
}
