package agent

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
)

// writers are where a child's stdout and stderr are shown; nil shows nothing.
type writers struct{ out, err *output.Writer }

// writersAt applies the job's flags for output to a rank. The last two arguments say what --label auto means.
func (m *member) writersAt(console *output.Console, labelOut, labelErr bool) writers {
	spec := m.group.agent.Spec
	writer := func(sink *output.Sink, stream job.Stream, auto bool) *output.Writer {
		shown, labelled := spec.Shows(m.Process), spec.Label == "always" || spec.Label == "auto" && auto
		if spec.Routing != nil {
			shown, labelled = spec.Routing.Shows(m.Rank-m.group.view.First, stream)
		}
		switch {
		case !shown:
			return nil
		case labelled && spec.Routing != nil && spec.Routing.Prefix != "":
			return sink.Prefixed(spec.Routing.PrefixOf(m.Rank, m.Rank-m.group.view.First))
		case labelled:
			return sink.Labelled(job.Label(m.Role, strconv.Itoa(m.Rank)), m.group.view.HostFirst+m.Rank)
		}
		return sink.Plain()
	}
	return writers{writer(console.Out, job.Stdout, labelOut), writer(console.Err, job.Stderr, labelErr)}
}

// scratch is a folder for small files that last as long as the job.
func (a *Agent) scratch() string { return state.ScratchFolder(a.socket) }

// logPath names a file under --log-dir, or nothing.
func (a *Agent) logPath(name ...string) string {
	if a.Spec.LogDir == "" {
		return ""
	}
	return filepath.Join(a.Spec.LogDir, a.Welcome.Job, filepath.Join(name...))
}

func (a *Agent) readsStdin(c *child) bool {
	return c.Role == a.Spec.Stdin.Role && c.Rank == a.Spec.Stdin.Rank
}

// openStdin appends the child's stdin to files.
func (a *Agent) openStdin(c *child, files *[]*os.File) (err error) {
	var stdin *os.File
	if a.readsStdin(c) {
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
func (a *Agent) openStreams(c *child, files *[]*os.File, to writers, logPath string, direct bool) (err error) {
	if err := a.openStdin(c, files); err != nil {
		return err
	}
	taps := []io.Writer{&c.activity}
	if logPath != "" {
		c.log = output.NewLog(logPath, func(err error) {
			a.tell(job.OutputLost{Message: fmt.Sprintf("cannot write the log of %s: %v", c.FullName(), err)})
		})
		taps = append(taps, c.log)
	}
	open := func(stream **output.Stream, ours *os.File, writer *output.Writer, taps ...io.Writer) (err error) {
		var theirs *os.File
		if direct && proc.IsTerminal(ours) {
			theirs, err = proc.Dup(ours)
		} else if ours, theirs, err = proc.Pipe(); err == nil {
			*stream = output.Relay(ours, writer, taps...)
		}
		if err != nil {
			return fmt.Errorf("starting %s: %w; raise the hard limit on open files (ulimit -Hn)", c.FullName(), err)
		}
		*files = append(*files, theirs)
		return nil
	}
	if err := open(&c.stdout, os.Stdout, to.out, append([]io.Writer{&c.printed}, taps...)...); err != nil {
		return err
	}
	return open(&c.stderr, os.Stderr, to.err, append([]io.Writer{&c.tail}, taps...)...)
}
