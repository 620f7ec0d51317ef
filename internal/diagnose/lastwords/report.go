package lastwords

import (
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/lazy"
)

const (
	// A report that may have been handled is dismissed by more lines than this.
	maxLinesAfter = 24
	// A report that looks fatal is dismissed only if those lines go on for longer than exit hooks do,
	exitHookTime = time.Minute
	// or by more lines than this that count a loop's steps.
	maxStepsAfter = 2
	// A native crash this soon after a report is part of the same failure.
	aftermath = 10 * time.Second
	// Of a message, the last two lines are kept, and the first ones up to this many in all.
	maxMessage = 16
)

// severity orders reports by how likely they are to be what ended the process.
type severity int

const (
	none       severity = iota // no report, or one that Python ignored or the program outlived
	logged                     // a communication library's error message, which need not end anything
	background                 // the traceback or panic of another thread, or of a child process
	caught                     // a traceback that the program printed itself, before it exited or went on
	native                     // an abort, a panic or a fatal signal
	uncaught                   // a traceback that reaches the top of the main script
)

// format is how a report is laid out.
type format int

const (
	traceback format = iota // frames, then the message
	panicking               // the message, then frames that are worth showing
	plain                   // the message; whatever frames follow say little
)

// report is one error, as far as it has been read.
type report struct {
	severity severity
	format   format
	began    time.Time
	script   string // the file of an uncaught exception's outermost frame
	frame    string // the innermost one
	// message ends with any ordinary lines that came right after it, which cannot be told from it.
	message []string

	group    bool     // it is an exception group
	wrapper  string   // the first line of the exception whose message holds this traceback
	earlier  *summary // of the exceptions that it is chained to
	implicit bool     // it was raised while those were handled, and not "from" them

	linesAfter, stepsAfter int
}

func (r *report) add(line string) {
	if len(r.message) == maxMessage {
		r.message = slices.Delete(r.message, maxMessage-2, maxMessage-1)
	}
	r.message = append(r.message, strings.Clone(line)) // or it would keep its whole piece of the stream alive
}

var stepLine = lazy.Regexp(`^\W{0,3}(?i:step|epoch|iter|iteration)\W{0,3}\d`)

// followedBy counts an ordinary line as a sign that the program went on.
func (r *report) followedBy(line string, now time.Time) {
	if r.severity == none {
		return
	}
	r.linesAfter++
	if stepLine().MatchString(line[:min(len(line), 16)]) {
		r.stepsAfter++
	}
	tooMany := r.linesAfter > maxLinesAfter && (r.severity < native || now.Sub(r.began) > exitHookTime)
	if tooMany || r.stepsAfter > maxStepsAfter {
		r.severity = none
	}
}

// supersedes reports whether r is a better explanation than an earlier report.
func (r *report) supersedes(earlier *report) bool {
	switch {
	case r.severity == native && earlier.severity == caught:
		// A destructor may throw right after a program has printed its exception and called exit.
		return earlier.linesAfter > 0 || r.began.Sub(earlier.began) > aftermath
	case r.severity == uncaught && earlier.severity == uncaught && r.script != earlier.script:
		// Two scripts are a parent and its child, and the one whose pipe broke failed second.
		return len(r.message) > 0 && !hasAnyPrefix(r.message[0], "BrokenPipeError", "ConnectionResetError", "EOFError", "KeyboardInterrupt")
	}
	return r.severity != none && r.severity >= earlier.severity
}

func (r *report) summary() summary {
	lines := slices.Concat([]string{r.wrapper, r.frame}, r.message)
	switch r.format {
	case panicking:
		lines = r.message[:min(len(r.message), maxWords)]
	case plain:
		lines = append(slices.Clip(r.message), r.frame)
	}
	kind, recognized := classify(r.judged(), r.frame)
	switch {
	case r.earlier == nil:
	case r.earlier.kind != Own && !recognized:
		// The program only passed on what the library had raised, or failed in dealing with it.
		return summary{shown(append([]string{r.earlier.gist()}, lines...)), r.earlier.kind}
	case r.earlier.kind == Own && kind != Own && r.implicit && !aboutConnection(r.earlier.gist()):
		// The program had failed, and then called a collective in a finally block.
		return *r.earlier
	}
	return summary{shown(lines), kind}
}

// judged returns the lines that decide the Kind. What follows the first may be an exit hook's, so it counts only where
// a message is known to go on.
func (r *report) judged() []string {
	if len(r.message) == 0 || r.format == plain || r.group || goesOn(r.message[0]) {
		return r.message
	}
	return r.message[:1]
}

func hasAnyPrefix(line string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(line, prefix) })
}

func containsAny(text string, parts ...string) bool {
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) })
}
