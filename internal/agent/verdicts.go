package agent

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/muster/muster/internal/job"
)

// maxAttempts have their verdicts in a report: the first, and the latest. The log folder has all.
const maxAttempts = 1000

// record keeps the verdict of an attempt, for the report and in the log folder.
func (a *Agent) record(v job.Verdict) {
	if n := len(a.attempts); n > 0 && a.attempts[n-1].Attempt == v.Attempt {
		a.attempts = a.attempts[:n-1]
	}
	if len(a.attempts) == maxAttempts {
		a.attempts = slices.Delete(a.attempts, 1, 2)
	}
	a.attempts = append(a.attempts, v)
	if a.Speaks || a.orphaned {
		a.writeVerdict(v, attemptFolder(v.Attempt))
	}
}

// recordLast keeps the job's verdict, which is also that of an attempt that has none yet. It returns all attempts'.
func (a *Agent) recordLast(v job.Verdict) []job.Verdict {
	if !a.Speaks && !a.orphaned {
		return nil
	}
	if n := len(a.attempts); (a.attempt >= 0 || len(v.Ranks) > 0) && (n == 0 || a.attempts[n-1].Attempt != v.Attempt) {
		v.Ranks = nil
		a.record(v)
	}
	if a.successors.Term == 0 {
		a.writeVerdict(v, "")
	}
	return a.attempts
}

func (a *Agent) writeVerdict(v job.Verdict, folder string) {
	if a.Spec.LogDir == "" || v.ExitCode == 0 {
		return
	}
	a.fileWork.Go(func() {
		for name, lines := range map[string][]string{"verdict.txt": v.Lines, "stacks.txt": v.Stacks} {
			path := a.logPath(folder, name)
			if len(lines) == 0 || os.MkdirAll(filepath.Dir(path), 0o700) != nil { // the ranks' logs have told of that
				continue
			}
			if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o666); err != nil {
				a.Console.Say("cannot keep the verdict: " + err.Error())
			}
		}
	})
}
