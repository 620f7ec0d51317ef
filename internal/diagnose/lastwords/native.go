package lastwords

import (
	"slices"
	"strings"

	"github.com/muster/muster/internal/lazy"
)

// noiseLine skips a line if it is a warning, a native stack frame, or part of faulthandler's dump of threads.
func (s *Scanner) noiseLine(line string) bool {
	switch {
	case s.state == inCrashed && isFrame(line):
		s.latest.frame, s.state = line, inNoise
	case s.state >= inNoise && line[0] == ' ':
	case strings.HasPrefix(line, "Current thread 0x") && s.latest.format == plain && s.latest.frame == "":
		s.state = inCrashed
	case isNoise(line):
		if s.state != inFrames { // another thread's line may come between frames
			s.state = inNoise
		}
	default:
		return false
	}
	return true
}

// noisePrefixes are indexed by their first byte, since every line is looked up.
var noisePrefixes = [256][]string{
	'C': {"Current thread", "C++ CapturedTraceback:"},
	'E': {"Exception raised from ", "Exception in thread ", "Extension modules: "},
	'P': {"Python runtime state: "},
	'S': {"Stack (most recent call first):"},
	'T': {"Thread 0x"},
	'f': {"frame #"},
	'n': {"note: run with `RUST_BACKTRACE"},
	's': {"stack backtrace:"},
}

func isNoise(line string) bool {
	if hasAnyPrefix(line, noisePrefixes[line[0]]...) || torchLogLevel(line) == 'W' {
		return true
	}
	if line[len(line)-1] == ':' && strings.HasPrefix(line, "Process ") && strings.Count(line, " ") == 1 {
		return true // multiprocessing announces a child's traceback
	}
	at := strings.Index(line, "Warning: ") // as in "train.py:3: UserWarning: text"
	return at > 0 && line[at-1] != ' ' && strings.Contains(line[:at], ": ")
}

var torchLogLine = lazy.Regexp(`^\[[WEF](\d{3,4} [\d:.]+)? \w+\.\w+:\d+\]`)

// torchLogLevel returns W, E or F for a warning, an error or a fatal error of torch's C++ code, and otherwise 0.
func torchLogLevel(line string) byte {
	if len(line) > 2 && line[0] == '[' && line[2] <= '9' && torchLogLine().MatchString(line) {
		return line[1]
	}
	return 0
}

func isRustPanic(line string) bool {
	return strings.HasPrefix(line, "thread '") && strings.Contains(line, " panicked at ")
}

// beginsNative holds the first bytes of the lines that nativeLine knows, to spare most lines its other tests.
var beginsNative = [256]bool{'A': true, 'F': true, 'f': true, 'p': true, 't': true, '[': true, '*': true, ' ': true}

// nativeLine reads a line if it begins the report of native code, or of a communication library.
func (s *Scanner) nativeLine(line string) bool {
	if !beginsNative[line[0]] {
		return false
	}
	level := torchLogLevel(line)
	r := report{severity: native, format: plain, began: s.now}
	switch {
	case strings.HasPrefix(line, "panic: "), strings.HasPrefix(line, "fatal error: "):
		r.format = panicking
	case isRustPanic(line):
		if !strings.HasPrefix(line, "thread 'main'") {
			r.severity = background
		}
	case strings.HasPrefix(line, terminateCalled+"after throwing"):
	case strings.HasPrefix(line, terminateCalled), strings.HasPrefix(line, "Fatal Python error: "), level == 'F',
		level == 'E' && strings.Contains(line, "Aborting process on rank"):
		s.abort(line)
		return true
	case level == 'E', isMPIError(line):
		if s.latest.severity == logged { // one error takes many lines of a log
			s.state = inMessage
			s.latest.add(line)
			s.ordinary.add(line, false)
			return true
		}
		r.severity = logged
	default:
		return false
	}
	if cause := s.cause(); cause.severity == logged && r.severity == native && s.now.Sub(cause.began) < watchdogDelay {
		r.began = cause.began
	}
	r.add(line)
	s.begin(r, inMessage)
	s.ordinary.add(line, false)
	return true
}

func isMPIError(line string) bool {
	return strings.HasPrefix(line, "Fatal error in ") ||
		strings.HasPrefix(line, "Abort(") && strings.Contains(line, ": Fatal error in ") ||
		strings.HasPrefix(line, "An MPI communication peer process ") || strings.Contains(line, "*** An error occurred in ")
}

var errorLine = lazy.Regexp(`(?i)error|fatal|fail|assert|abort|invalid|corrupt`)

// abort reads a line that tells of a crash but not of its reason, which is in what came before.
func (s *Scanner) abort(line string) {
	cause, r := s.cause(), report{severity: native, format: plain, began: s.now}
	switch {
	case cause.severity >= native, cause.severity > logged && s.now.Sub(cause.began) <= aftermath:
		s.state = inNoise
		return
	case cause.severity == logged:
		r.began, r.message = cause.began, slices.Clone(cause.message)
	default:
		before := s.ordinary.list()
		if at := slices.IndexFunc(before, errorLine().MatchString); at >= 0 {
			r.message = before[at:]
		}
	}
	r.add(line)
	s.begin(r, inNoise)
}
