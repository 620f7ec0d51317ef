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
	if i := a.recordOf(v); i >= 0 {
		a.attempts = slices.Delete(a.attempts, i, i+1)
	}
	if len(a.attempts) == maxAttempts {
		a.attempts = slices.Delete(a.attempts, 1, 2)
	}
	a.attempts = append(a.attempts, v)
	if a.Speaks || a.orphaned {
		a.writeVerdict(v, attemptFolder(v.Role, v.Attempt))
	}
}

// recordOf finds the verdict that is kept for the same attempt, or returns -1.
func (a *Agent) recordOf(v job.Verdict) int {
	return slices.IndexFunc(a.attempts, func(kept job.Verdict) bool {
		return kept.Attempt == v.Attempt && job.Shown(kept.Role) == job.Shown(v.Role)
	})
}

// recordLast keeps the job's verdict, which is also that of an attempt that has none yet. Where there are several gangs,
// a leader has seen to that. It returns all attempts'.
func (a *Agent) recordLast(v job.Verdict) []job.Verdict {
	if !a.Speaks && !a.orphaned {
		return nil
	}
	gangs, last := a.Spec.Gangs(), v
	last.Ranks = nil
	for _, gang := range gangs {
		attempt, begun := a.latest[gang.Name]
		if a.orphaned {
			last.Role, last.Attempt = gang.Name, attempt
		}
		if (a.orphaned || len(gangs) == 1) && (begun || len(v.Ranks) > 0) && a.recordOf(last) < 0 {
			a.record(last)
		}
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
