package lastwords

import (
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/diagnose/printable"
)

// PythonTraceback begins the report of a Python exception.
const PythonTraceback = "Traceback (most recent call last):"

const (
	terminateCalled = "terminate called "
	// Of a long line, the start is kept for its message, and the end for a traceback that may begin there.
	lineStart, lineEnd = 2000, 48
	// torch's watchdog logs its error, and may dump its state for a minute or so before it throws.
	watchdogDelay = 2 * time.Minute
)

// state says what the next line is expected to be.
type state int

const (
	outside   state = iota
	inFrames        // of a traceback, until its message
	inMessage       // of the latest report
	inNoise         // indented lines belong to a warning or a dump of threads
	inCrashed       // as inNoise, in the dump of the thread that crashed
)

// Scanner reads a stream as it comes, in bounded memory, and keeps the report that best explains its end.
// The zero value is ready to use.
type Scanner struct {
	errorText bool // the text is one error, so no line in it shows that a program went on

	now     time.Time
	partial string // the unfinished line
	redrawn bool   // a carriage return has ended the last line, so the next takes its place

	state  state
	label  string // what stood before the latest traceback's header, and may stand before its other lines
	link   string // the line that chains the next traceback to the latest
	latest report
	best   report // of those before the latest

	ordinary, all lastLines // for a stream that has no report
}

// Scan takes the next piece of the stream.
func (s *Scanner) Scan(text string, now time.Time) {
	s.now = now
	hasReturn, hasEscape := strings.Contains(text, "\r"), strings.Contains(text, "\x1b") || s.partial != ""
	for text != "" {
		end := strings.IndexByte(text, '\n')
		if end < 0 {
			end = len(text)
		}
		line := text[:end]
		for hasReturn {
			drawn, rest, found := strings.Cut(line, "\r")
			if !found {
				break
			}
			s.redrawn = s.endLine(drawn, hasEscape) || s.redrawn
			line = rest
		}
		if end == len(text) {
			s.partial = clip(s.partial + clip(line))
			return
		}
		s.endLine(line, hasEscape)
		s.redrawn, text = false, text[end+1:]
	}
}

func clip(line string) string {
	if len(line) <= lineStart+lineEnd {
		return line
	}
	return line[:lineStart] + line[len(line)-lineEnd:]
}

// endLine reads a line, of which s.partial is the start, and reports whether it had any text.
func (s *Scanner) endLine(line string, mayHaveEscape bool) bool {
	if s.partial != "" {
		line, s.partial = s.partial+clip(line), ""
	}
	line = clip(line)
	if mayHaveEscape && strings.Contains(line, "\x1b") {
		line = printable.Line(line)
	}
	if strings.HasPrefix(line, "[rank") { // torch's label
		if label, rest, found := strings.Cut(line, "]:"); found && len(label) < 13 {
			line = strings.TrimPrefix(rest, " ")
		}
	}
	if s.label != "" && s.state != outside {
		line = strings.TrimPrefix(strings.TrimPrefix(line, s.label), strings.TrimSpace(s.label))
	}
	for line != "" && line[len(line)-1] <= ' ' {
		line = line[:len(line)-1]
	}
	if line == "" {
		return false
	}
	s.all.add(line, s.redrawn)
	if !s.groupLine(line) && !s.pythonLine(line) && !s.noiseLine(line) && !s.nativeLine(line) {
		s.ordinaryLine(line)
	}
	return true
}

// cause is the report that explains the end of the stream. Its severity is none if there is no such report.
func (s *Scanner) cause() *report {
	if s.latest.supersedes(&s.best) {
		return &s.latest
	}
	return &s.best
}

func (s *Scanner) begin(r report, next state) {
	s.best = *s.cause()
	s.latest, s.state, s.label, s.link = r, next, "", ""
}

// Crash reports whether the stream ends in a crash, and when the report of it began.
func (s *Scanner) Crash() (began time.Time, crashed bool) {
	if cause := s.cause(); cause.severity > logged {
		return cause.began, true
	}
	return time.Time{}, false
}

// Caught says that no uncaught Python exception ended the process, whatever its tracebacks look like.
func (s *Scanner) Caught() {
	for _, r := range []*report{&s.best, &s.latest} {
		if r.severity == uncaught && r.linesAfter > maxLinesAfter {
			r.severity = none
		}
	}
}

func (s *Scanner) summary() summary {
	end := *s // more of the unfinished line may come, so a copy reads it
	end.latest.message = slices.Clone(s.latest.message)
	end.endLine("", true)
	cause, lines := end.cause(), end.ordinary.list()
	switch {
	case cause.severity != none && len(cause.message) > 0:
		return cause.summary()
	case cause.severity != none || len(lines) == 0:
		return summary{shown(end.all.list()), Own}
	}
	return summary{shown(lines), classifyEach(lines)}
}

func (s *Scanner) ordinaryLine(line string) {
	s.ordinary.add(line, s.redrawn)
	s.link = ""
	switch s.state {
	case inMessage:
		if !s.redrawn && s.latest.severity != none {
			s.latest.add(line)
		}
	case inNoise, inCrashed:
		s.state = outside
	}
	if !s.errorText {
		s.best.followedBy(line, s.now)
		s.latest.followedBy(line, s.now)
	}
}

// lastLines keeps the last five lines.
type lastLines struct {
	ring  [5]string
	count uint
}

func (l *lastLines) add(line string, replaceLast bool) {
	if !replaceLast || l.count == 0 {
		l.count++
	}
	l.ring[(l.count-1)%uint(len(l.ring))] = line
}

func (l *lastLines) list() []string {
	var lines []string
	size := uint(len(l.ring))
	for i := l.count - min(l.count, size); i < l.count; i++ {
		lines = append(lines, l.ring[i%size])
	}
	return lines
}
