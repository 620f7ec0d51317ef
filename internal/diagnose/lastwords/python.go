package lastwords

import (
	"strings"

	"github.com/muster/muster/internal/lazy"
)

var (
	// exceptionLine begins with the name of a type.
	exceptionLine = lazy.Regexp(`^[\pL_][\pL\pN_.<>]*(:|$)`)
	// syntaxErrorLine is all the traceback there is of a main script that does not compile.
	syntaxErrorLine = lazy.Regexp(`^  File ".*", line \d+$`)
)

func isFrame(line string) bool { return strings.HasPrefix(line, "  File ") }

// pythonLine reads a line if it is part of a traceback, up to the first of its message.
func (s *Scanner) pythonLine(line string) bool {
	switch {
	case strings.HasSuffix(line, PythonTraceback):
		s.beginTraceback(strings.TrimSuffix(line, PythonTraceback))
	case strings.HasPrefix(line, "Exception ignored "), line == "Error in atexit._run_exitfuncs:":
		s.begin(report{began: s.now}, inFrames)
	case line == "The above exception was the direct cause of the following exception:",
		line == "During handling of the above exception, another exception occurred:":
		if s.state == inMessage || s.state == inNoise { // C++ frames may end a message
			s.link = line
		}
	case s.state == inFrames && isFrame(line):
		s.addFrame(line)
	case s.state == inFrames && line[0] == ' ': // source code
	case s.state == inFrames && exceptionLine().MatchString(line):
		s.latest.add(line)
		s.state = inMessage
		if s.latest.severity != none {
			s.ordinary.add(line, false)
		}
	case isFrame(line) && syntaxErrorLine().MatchString(line):
		s.begin(report{severity: caught, began: s.now, frame: line}, inFrames)
	default:
		return false
	}
	return true
}

// beginTraceback is given what stands before the header on its line.
func (s *Scanner) beginTraceback(before string) {
	label, group := strings.CutSuffix(before, "  + Exception Group ")
	previous, r := s.latest, report{severity: caught, began: s.now, group: group}
	// DataLoader, torch.multiprocessing and muster's pools put a worker's traceback in their message.
	wrapped := s.state == inMessage && previous.format == traceback && len(previous.message) <= 2 &&
		(before == "Original " || strings.HasSuffix(previous.message[0], ":"))
	switch {
	case s.link != "":
		earlier := previous.summary()
		r.earlier, r.implicit, r.wrapper = &earlier, strings.HasPrefix(s.link, "During"), previous.wrapper
	case wrapped:
		r.wrapper = previous.message[0]
	case s.state == inFrames && previous.frame != "" && exceptionLine().MatchString(before):
		r.wrapper = before
	case s.state == inFrames && previous.severity == none && previous.frame == "": // after "Exception ignored"
	default:
		s.begin(r, inFrames)
		s.label = label
		return
	}
	// It is the same report still. If that was dismissed for its length, its frames will revive it.
	r.began, r.script = previous.began, previous.script
	if previous.linesAfter <= maxLinesAfter || previous.severity != none {
		r.severity = previous.severity
	}
	s.latest, s.state, s.link = r, inFrames, ""
}

// addFrame tells from a traceback's outer frames who printed it.
func (s *Scanner) addFrame(line string) {
	r := &s.latest
	place, function, _ := strings.Cut(line, ", in ")
	file, _, _ := strings.Cut(place, ", line ")
	outermost := r.frame == ""
	r.frame = line
	switch {
	case r.severity == none || r.wrapper != "":
	case function == "spawn_main", outermost && (function == "_bootstrap" || function == "_bootstrap_inner"):
		r.severity = background
	case outermost && (function == "_run_module_as_main" || function == "<module>" && !strings.Contains(file, "-packages/")):
		r.severity, r.script = uncaught, file
	}
}

// groupLine reads a line if it is part of an exception group, whose members become lines of its message.
func (s *Scanner) groupLine(line string) bool {
	if !s.latest.group || s.state != inFrames && s.state != inMessage {
		return false
	}
	margin := strings.TrimLeft(line, " ")
	text, inside := strings.CutPrefix(margin, "| ")
	switch {
	case !inside:
		return margin == "|" || strings.HasPrefix(margin, "+-")
	case s.state == inFrames:
		return s.pythonLine(text)
	case exceptionLine().MatchString(text):
		s.latest.add("  " + text)
	}
	return true
}
