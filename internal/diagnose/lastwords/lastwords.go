// Package lastwords reads the end of a process's stderr, or the text of an error: what went wrong, and whose fault
// it may be.
package lastwords

import (
	"slices"
	"strings"

	"github.com/muster/muster/internal/diagnose/printable"
)

const (
	mostLastWords = 8 // lines; with the rest of a verdict they stay within 12
	widestLine    = 300
	// mostAfterError: more lines than this after an exception mean that the program went on.
	mostAfterError = 24
)

// PythonTraceback begins the report of a Python exception.
const PythonTraceback = "Traceback (most recent call last):"

// CrashMarkers begin what a runtime prints when an error is fatal. All but Python's stand at the start of a line.
var CrashMarkers = []string{PythonTraceback, "panic: ", "fatal error: ", "terminate called ", "Fatal Python error: "}

// Of picks the lines of a stderr tail that say what went wrong.
func Of(tail string) []string {
	lines := plainLines(tail)
	words, found := crash(lines)
	if !found {
		return lines[max(0, len(lines)-5):]
	}
	if len(words) > mostLastWords {
		words = slices.Concat(words[:mostLastWords-3], []string{"..."}, words[len(words)-2:])
	}
	return words
}

// Gist is the one line of the last words that names the error.
func Gist(tail string) string {
	words := slices.DeleteFunc(Of(tail), func(line string) bool { return line[0] == ' ' })
	return append(words, "no message")[0]
}

// EndsInCrash reports whether a traceback or panic is the last thing in a stderr tail.
func EndsInCrash(tail string) bool {
	_, found := crash(plainLines(tail))
	return found
}

// crash finds the last crash report, and returns its innermost frame and its message.
func crash(lines []string) (words []string, found bool) {
	for start, line := range slices.Backward(lines) {
		if strings.HasSuffix(line, PythonTraceback) {
			return pythonError(lines[start+1:])
		}
		if slices.ContainsFunc(CrashMarkers, func(marker string) bool { return strings.HasPrefix(line, marker) }) {
			// Native code often aborts while a Python that has just raised shuts down.
			if words, found := crash(lines[:start]); found && len(words) <= 3 {
				return words, true
			}
			return lines[start:min(len(lines), start+mostLastWords)], true
		}
	}
	return nil, false
}

func pythonError(lines []string) (words []string, found bool) {
	var frame []string
	for i, line := range lines {
		if strings.HasPrefix(strings.TrimLeft(line, " |"), "File ") {
			frame = []string{line}
		} else if !strings.HasPrefix(line, " ") {
			// torch appends its C++ stack, which tells a user nothing.
			rest := slices.DeleteFunc(slices.Clone(lines[i:]), func(l string) bool { return strings.HasPrefix(l, "frame #") })
			return append(frame, rest...), len(rest) <= mostAfterError
		}
	}
	return lines, true
}

// plainLines splits a tail into its non-empty lines, as a terminal would have left them.
func plainLines(tail string) []string {
	var lines []string
	for line := range strings.Lines(tail) {
		line = strings.TrimRight(line, " \t\r\n")
		line = printable.Line(line[strings.LastIndexByte(line, '\r')+1:])
		if label, rest, found := strings.Cut(line, "]:"); found && strings.HasPrefix(label, "[rank") && len(label) < 13 {
			line = strings.TrimPrefix(rest, " ") // torch's own label
		}
		if runes := []rune(line); len(runes) > widestLine {
			line = string(runes[:widestLine]) + "..."
		}
		if line != "" {
			lines = append(lines, line)
		}
	}
	return lines
}

// lostPeerSigns are what communication libraries say when the fault is another rank's.
var lostPeerSigns = []string{
	"lost rank ", "lost node ", // muster
	"connection closed by peer", "gloo connectfullmesh failed", "timeout self_rank", // gloo
	"distnetworkerror", "diststoreerror", // torch's store
	"ncclremoteerror", "collective operation timeout", // NCCL
	"pmi_barrier", // MPI
}

// Any program may say one of brokenLinkSigns, of a download for instance. It counts only beside one of linkOwners.
var (
	brokenLinkSigns = []string{
		"connection reset by peer", "broken pipe", "socket closed", "socket unexpectedly closed", "timed out waiting",
		"connection was likely closed", "remote process exited", "process failed", "read from socket failed",
	}
	linkOwners = []string{"gloo", "c10d", "torch/distributed", "nccl", "mpi_", "mpid", "mpich", "mpi4py"}
)

// Kind says whose trouble an error tells of.
type Kind int

const (
	Own    Kind = iota // the process's own, as far as its words show
	Victim             // it lost a peer
	Waiter             // it gave up waiting for a peer
)

// Classify judges the last words of a process, or the text of an error.
func Classify(tail string) Kind {
	words := strings.ToLower(strings.Join(Of(tail), "\n"))
	says := func(signs []string) bool {
		return slices.ContainsFunc(signs, func(sign string) bool { return strings.Contains(words, sign) })
	}
	if says(lostPeerSigns) || says(brokenLinkSigns) && says(linkOwners) {
		return Victim
	}
	return Own
}
