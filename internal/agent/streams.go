package agent

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
)

// voices is where a child's stdout and stderr are shown; nil shows nothing.
type voices struct{ out, err *output.Writer }

// rankVoices applies --show and --label to a rank. The last two arguments say what auto means.
func (a *Agent) rankVoices(console *output.Console, rank int, labelOut, labelErr bool) voices {
	if t := a.Spec.Torchrun; t != nil { // it has flags of its own for both
		voice := func(sink *output.Sink, stream job.Stream) *output.Writer {
			switch shown, labelled := t.Shows(rank-a.ranks.attempt.First, stream); {
			case !shown:
				return nil
			case labelled:
				return sink.Labelled(rank)
			}
			return sink.Plain()
		}
		return voices{voice(console.Out, job.Stdout), voice(console.Err, job.Stderr)}
	}
	if a.Spec.Show != nil && !a.Spec.Show.Has(rank) {
		return voices{}
	}
	voice := func(sink *output.Sink, auto bool) *output.Writer {
		if a.Spec.Label == "always" || a.Spec.Label == "auto" && auto {
			return sink.Labelled(rank)
		}
		return sink.Plain()
	}
	return voices{voice(console.Out, labelOut), voice(console.Err, labelErr)}
}

// scratch is a folder for small files that last as long as the job.
func (a *Agent) scratch() string { return strings.TrimSuffix(a.socket, filepath.Ext(a.socket)) + ".d" }

// logPath names a file under --log-dir, or nothing.
func (a *Agent) logPath(name ...string) string {
	if a.Spec.LogDir == "" {
		return ""
	}
	return filepath.Join(a.Spec.LogDir, a.Welcome.Job, filepath.Join(name...))
}

// openStdin appends the child's stdin to files.
func (a *Agent) openStdin(c *child, files *[]*os.File) (err error) {
	var stdin *os.File
	if c.Rank == a.Spec.Stdin {
		stdin, err = a.Stdin()
	}
	if stdin == nil && err == nil {
		stdin, err = os.Open(os.DevNull)
	}
	if err == nil {
		*files = append(*files, stdin)
	}
	return err
}

// openStreams appends the child's stdin, stdout and stderr to files, and begins to relay the last two. With direct,
// a stream that leads to our terminal is that terminal.
func (a *Agent) openStreams(c *child, files *[]*os.File, v voices, logPath string, direct bool) (err error) {
	if err := a.openStdin(c, files); err != nil {
		return err
	}
	taps := []io.Writer{&c.activity}
	if logPath != "" {
		c.log = output.NewLog(logPath, func(err error) {
			a.tell(job.OutputLost{Message: fmt.Sprintf("cannot write the log of %s: %v", job.Who(c.Rank), err)})
		})
		taps = append(taps, c.log)
	}
	open := func(stream **output.Stream, ours *os.File, voice *output.Writer, taps ...io.Writer) (err error) {
		var theirs *os.File
		if direct && proc.IsTerminal(ours) {
			theirs, err = proc.Dup(ours)
		} else if ours, theirs, err = proc.Pipe(); err == nil {
			*stream = output.Relay(ours, voice, taps...)
		}
		if err != nil {
			return fmt.Errorf("starting %s: %w; raise the hard limit on open files (ulimit -Hn)", job.Who(c.Rank), err)
		}
		*files = append(*files, theirs)
		return nil
	}
	if err := open(&c.stdout, os.Stdout, v.out, append([]io.Writer{&c.printed}, taps...)...); err != nil {
		return err
	}
	return open(&c.stderr, os.Stderr, v.err, append([]io.Writer{&c.tail}, taps...)...)
}
