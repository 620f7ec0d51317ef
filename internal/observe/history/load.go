package history

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
)

const (
	// silence is how old a record from another host gets before its job counts as lost. A file's age is the only sign
	// of life there, so this leaves room for clocks that differ and for the caches of NFS.
	silence = 10 * refreshInterval
	// publishTime is how long a job may take to appear among the live ones.
	publishTime = 2 * time.Second
)

// Load returns the recorded jobs, oldest first. It skips files that are damaged, or of a later version.
func Load() []Record {
	now, published := time.Now(), map[string]bool{}
	for _, r := range state.Records() { // first, as a job withdraws this only once its verdict is written
		published[r.Job] = true
	}
	byJob := map[string][]file{}
	state.ReadHistory(func(f file, wrote time.Time) {
		if r := f.Record; f.Version == version && r.Job != "" && (r.State == Running || r.State == Ended && r.ExitCode != nil) {
			f.wrote = wrote
			f.alive, f.certain = f.Writer.Alive(wrote) // now, so that the last file of a writer that is gone is yet to be listed
			byJob[r.Job] = append(byJob[r.Job], f)
		}
	})
	var records []Record
	for id, files := range byJob {
		records = append(records, merge(files, published[id], now))
	}
	slices.SortFunc(records, func(a, b Record) int { return cmp.Or(a.Started.Compare(b.Started), cmp.Compare(a.Job, b.Job)) })
	return records
}

// merge makes one record of a job's files.
func merge(files []file, published bool, now time.Time) Record {
	slices.SortFunc(files, func(a, b file) int {
		return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(b.Term, a.Term), cmp.Compare(b.Revision, a.Revision))
	})
	first := files[0]
	r := first.Record
	for _, f := range files { // under earlier leaders
		if earlier := r.Started.Sub(f.Record.Started); f.Term < first.Term && earlier > 0 {
			r.Started, r.Seconds = f.Record.Started, r.Seconds+earlier.Round(time.Millisecond).Seconds()
		}
	}
	if r.State == Ended || first.alive && first.certain {
		return r
	}
	// If the leader has written since, the agent was only cut off, and the job went on without it.
	if at := slices.IndexFunc(files, func(f file) bool { return f.Record.State == Ended && !first.wrote.After(f.wrote) }); at >= 0 {
		witness := files[at].Record
		if len(witness.Attempts) < len(r.Attempts) { // not every agent is told of them
			witness.Attempts = r.Attempts
		}
		r.Report, r.State, r.ExitCode, r.Seconds = witness.Report, Ended, witness.ExitCode, max(r.Seconds, witness.Seconds)
		return r
	}
	switch {
	case !first.alive, !published && now.Sub(r.Started) > publishTime: // its own host has swept up after it
		return r.withoutVerdict(Killed, "muster on %s was killed, or its machine went down, and left no verdict")
	case now.Sub(first.wrote) > silence:
		return r.withoutVerdict(Lost, "muster on %s has gone silent: it was killed or suspended, or its machine is down")
	}
	return r
}

func (r Record) withoutVerdict(s State, format string) Record {
	r.State, r.Reason, r.Message = s, job.Reason(s), []string{fmt.Sprintf(format, r.Leader)}
	return r
}

// Find returns the job with this id, or the latest with this name. It finds none while such a job may still run.
func Find(name string) (_ Record, found bool) {
	matches := slices.DeleteFunc(Load(), func(r Record) bool { return r.Job != name && r.Name != name })
	if name == "" || len(matches) == 0 || slices.ContainsFunc(matches, func(r Record) bool { return r.State == Running }) {
		return Record{}, false
	}
	return matches[len(matches)-1], true
}
