package diagnose

import (
	"testing"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
)

func waitFor(what string, missing ...int) *status.Wait {
	set := job.RankSet(missing)
	return &status.Wait{Kind: status.InCollective, What: what, For: set.String(), Missing: set, Seconds: 41}
}

func TestStalls(t *testing.T) {
	crash := &status.Crash{Tail: "Traceback (most recent call last):\n  File \"a.py\", line 1\nValueError: bad mesh\n", Ago: 9 * time.Second}
	const raised = "rank 2 printed a traceback 9s ago but has not exited (ValueError: bad mesh)"
	for name, c := range map[string]struct {
		arrange        func(r []status.Rank)
		line, suspects string
	}{
		"a chain of waits leads to its end": {func(r []status.Rank) {
			r[0].Wait, r[1].Wait, r[3].Wait = waitFor("an allreduce", 1), waitFor("an allreduce", 3), waitFor("an allreduce", 2)
		}, "ranks 0-1,3 have waited 41s in an allreduce for rank 2", "2"},
		"a rank that has raised waits to exit": {func(r []status.Rank) {
			r[2].Crash, r[2].Wait = crash, waitFor("MPI_Finalize", 0, 1, 3)
			r[2].Wait.AtExit = true
		}, raised, "2"},
		"the others wait for one that has raised": {func(r []status.Rank) {
			r[2].Crash, r[0].Wait = crash, waitFor("a send", 2)
		}, raised, "2"},
		"one that went on to wait has handled its error": {func(r []status.Rank) {
			r[2].Crash, r[2].Wait = crash, waitFor("a send", 1)
		}, "rank 2 has waited 41s in a send for rank 1", "1"},
		"so has one that nobody waits for": {func(r []status.Rank) {
			r[2].Crash, r[0].Wait = crash, waitFor("a send", 1)
		}, "rank 0 has waited 41s in a send for rank 1", "1"},
		"text from a rank stays text": {func(r []status.Rank) { r[0].Wait = waitFor("\x1b[2Ja\a") }, "rank 0 has waited 41s in a\uFFFD", ""},
	} {
		ranks := make([]status.Rank, 4)
		for i := range ranks {
			ranks[i] = status.Rank{Rank: i, State: status.Sleeping}
		}
		c.arrange(ranks)
		if line, suspects := Stall(ranks); line != c.line || suspects.String() != c.suspects {
			t.Errorf("%s: got %q, %v", name, line, suspects)
		}
	}
}
