package history

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// isolate returns the history's folder, in a state folder of the test's own.
func isolate(t *testing.T) string {
	t.Setenv("MUSTER_DIR", t.TempDir())
	dir := filepath.Join(must(state.Dir()), "history")
	check(os.Mkdir(dir, 0o700))
	return dir
}

func write(r Record, v job.Verdict) {
	w := NewWriter(r, 0, 0)
	w.End(v, false)
	<-w.done
}

func named(id string) Record { return Record{Report: job.Report{Job: id}} }

func TestVersion1IsReadAndOtherFilesAreSkipped(t *testing.T) {
	dir, text := isolate(t), string(must(os.ReadFile("testdata/version1.json")))
	other := strings.ReplaceAll(text, "87a383b7", "00000000")
	for name, content := range map[string]string{
		"good": text, "empty": "", "cut": other[:len(other)/2], "list": "[1]", "bare": `{"version":1}`,
		"later": strings.Replace(other, `"version":1`, `"version":2`, 1), "odd": strings.Replace(other, `"ended"`, `"paused"`, 1),
	} {
		check(os.WriteFile(filepath.Join(dir, name+".json"), []byte(content), 0o600))
	}
	r, found := Find("train")
	if all := Load(); !found || len(all) != 1 {
		t.Fatalf("got %+v", all)
	}
	want := `job 87a383b7 (train): run, 2 ranks on 2 nodes, failed (124) after 11m40s
started: ` + time.Date(2026, 3, 2, 19, 25, 0, 0, time.UTC).Local().Format(time.DateTime) + ` on n1
command: python3 train.py --tag 'a b'
logs:    /logs/87a383b7

attempt 0: failed (7)
  rank 1 exited with status 7
    no data

attempt 1: failed (124), with the job's verdict

verdict:
  no progress for 10m0s: ranks 0-1 are asleep

stacks:
  rank 1 (n2, pid 6212), sleeping
      load_batch  /src/train.py:14
`
	if r.Text() != want || *r.Culprit.PID != 6212 || *r.Ranks[0].Signal != 15 {
		t.Errorf("got %+v:\n%s", r, r.Text())
	}
}

func TestAHugeVerdictIsShortened(t *testing.T) {
	dir := isolate(t)
	escaped := strings.Repeat("\x01é", 5000) // JSON makes it longer
	attempt := job.Verdict{
		ExitCode: 1, Lines: []string{"rank 3 failed", escaped}, Stacks: slices.Repeat([]string{escaped[:300]}, 400), Culprit: &job.Exit{Tail: escaped + "last"},
	}
	v, r := attempt, named("huge")
	for attempt.Attempt = 0; attempt.Attempt < 1000; attempt.Attempt++ {
		v.Attempts = append(v.Attempts, attempt)
	}
	v.Ranks, r.Command = make([]job.Exit, 10000), slices.Repeat([]string{escaped}, 100)
	write(r, v)
	files := must(os.ReadDir(dir))
	if size := must(files[0].Info()).Size(); len(files) != 1 || size > maxFileSize {
		t.Fatalf("%d files, of %d bytes", len(files), size)
	}
	r, _ = Find("huge")
	first, last := r.Attempts[0], r.Attempts[maxAttempts-1]
	if first.Attempt != 0 || last.Attempt != 999 || first.Message[0] != "rank 3 failed" || !strings.HasSuffix(r.Culprit.StderrTail, "last") {
		t.Errorf("got %+v", r)
	}
}

func TestJobsThatEndTogetherPruneOnlyTheOldest(t *testing.T) {
	dir := isolate(t)
	old := func(i int) string { return filepath.Join(dir, fmt.Sprint(i, ".json")) }
	for i := range maxFiles {
		check(os.WriteFile(old(i), nil, 0o600))
		check(os.Chtimes(old(i), time.Time{}, time.Unix(int64(1+i), 0)))
	}
	const jobs = 20
	var ending sync.WaitGroup
	for i := range jobs {
		ending.Go(func() { write(named(fmt.Sprint(i)), job.Verdict{}) })
	}
	ending.Wait()
	_, oldest := os.Stat(old(0))
	_, newer := os.Stat(old(maxFiles - filesAfterPruning + 3*jobs))
	if left := len(must(os.ReadDir(dir))); len(Load()) != jobs || left > filesAfterPruning+jobs || oldest == nil || newer != nil {
		t.Errorf("%d records in %d files; the oldest: %v; a newer one: %v", len(Load()), left, oldest, newer)
	}
}

func TestWhatIsMadeOfAJobWithoutItsLeadersVerdict(t *testing.T) {
	now := time.Now()
	leader := func(alive, certain bool, age time.Duration) file {
		r := Record{Report: job.Verdict{Attempts: []job.Verdict{{}}}.NewReport("id"), State: Running, Started: now.Add(-time.Hour)}
		return file{Record: r, alive: alive, certain: certain, wrote: now.Add(-age)}
	}
	witness := file{Node: 1, Record: Record{State: Ended, ExitCode: new(job.ExitInternal)}, wrote: now.Add(-time.Minute)}
	for name, c := range map[string]struct {
		files     []file
		published bool
		want      State
	}{
		"suspended here":        {[]file{witness, leader(true, true, time.Hour)}, true, Running},
		"gone from here":        {[]file{leader(false, true, 0)}, true, Killed},
		"fresh elsewhere":       {[]file{leader(true, false, time.Minute)}, true, Running},
		"silent elsewhere":      {[]file{leader(true, false, time.Hour)}, true, Lost},
		"swept elsewhere":       {[]file{leader(true, false, 0)}, false, Killed},
		"lost by an agent":      {[]file{witness, leader(true, false, 2*time.Minute)}, true, Ended},
		"outliving such a loss": {[]file{witness, leader(true, false, 0)}, true, Running},
	} {
		if got := merge(c.files, c.published, now); got.State != c.want || len(got.Attempts) != 1 {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
