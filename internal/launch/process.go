package launch

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
)

// Standalone connects an agent to the streams and signals of this process, which must be muster's own.
func Standalone(spec job.Spec, secret []byte) Options {
	return Options{
		Spec: spec, Secret: secret,
		Stdout: os.Stdout, Stderr: os.Stderr, Traits: output.StdTraits(), Stdin: ownStdin, Signals: Signals(),
		Conclude: Announcer(spec),
	}
}

// Main runs a job in a process of muster's own, and returns its exit status.
func Main(spec job.Spec, secret []byte, conclude Conclusion) int {
	options := Standalone(spec, secret)
	options.Conclude = conclude
	return Run(context.Background(), options).ExitCode
}

// A Conclusion tells the user how a job has ended.
type Conclusion func(id string, v job.Verdict, console *output.Console)

// Announcer is the usual Conclusion.
func Announcer(spec job.Spec) Conclusion {
	return func(id string, v job.Verdict, console *output.Console) { Announce(spec, id, v, console) }
}

// Announce prints a verdict, and writes it where --report says. Neither waits for the other, as either may block.
func Announce(spec job.Spec, id string, v job.Verdict, console *output.Console) {
	written := make(chan error, 1)
	go func() {
		defer close(written)
		if spec.Report != "" && !wentOnWithoutUs(spec, id, v) {
			written <- os.WriteFile(spec.Report, v.Report(id), 0o666)
		}
	}()
	if v.ExitCode != 0 {
		console.Say(v.Lines...)
	}
	if err := <-written; err != nil {
		console.Say(fmt.Sprintf("cannot write the report: %v", err))
	}
}

// wentOnWithoutUs reports whether the report, which may be in a shared folder, already says more of the job than an agent
// that was cut off from it knows.
func wentOnWithoutUs(spec job.Spec, id string, v job.Verdict) bool {
	if !spec.TakesLateNodes() || v.Reason != job.ReasonNodeLost {
		return false
	}
	if info, err := os.Stat(spec.Report); err != nil || !info.Mode().IsRegular() {
		return false
	}
	var report job.Report
	data, _ := os.ReadFile(spec.Report)
	return json.Unmarshal(data, &report) == nil && report.Job == id && (report.Reason != v.Reason || len(report.Attempts) > len(v.Attempts))
}

// ownStdin is nil when it is a terminal that we are in the background of: a rank has no job control to keep it from
// taking the shell's keys.
func ownStdin() (*os.File, error) {
	if proc.StdinInBackground() {
		return nil, nil
	}
	return proc.Dup(os.Stdin)
}

// Signals takes over the signals of this process.
func Signals() <-chan job.Signalled {
	raw, signals := make(chan os.Signal, 16), make(chan job.Signalled, 16)
	go func() {
		signal.Notify(raw, append(proc.Forwarded(), syscall.SIGTSTP, syscall.SIGCONT)...)
		signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // so that a write fails instead
		interrupted := false
		for s := range raw {
			event := job.Signalled{Signal: s.(syscall.Signal)}
			if _, foreground := proc.Terminal(); s == syscall.SIGINT && foreground {
				event.Again, interrupted = interrupted, true
			}
			signals <- event
		}
	}()
	return signals
}

func ends(s syscall.Signal) bool {
	return s == syscall.SIGINT || s == syscall.SIGTERM || s == syscall.SIGHUP || s == syscall.SIGQUIT
}
