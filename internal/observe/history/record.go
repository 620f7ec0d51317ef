// Package history keeps a record of each job in the state folder, for `muster ps --all` and `muster status`.
//
// The leader's agent writes the record when the job begins, after each failed attempt, twice a minute, and at the end.
// So a record without a verdict, whose writer is gone, is that of a job whose muster was killed. If the leader is lost,
// a few other agents write the verdict that they reach, and the reader puts the files together.
package history

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
)

// The bounds, which docs/limits.md lists.
const (
	maxFiles, filesAfterPruning = 500, 450
	maxFileSize                 = 256 << 10
	maxAttempts                 = 100 // the first, and the latest
	maxRanks                    = 512 // a larger job's record lists none
)

// State is how far a job is known to have come.
type State string

const (
	Running State = "running"
	Ended   State = "ended"  // with a verdict
	Killed  State = "killed" // its muster is gone, and left no verdict
	Lost    State = "lost"   // its muster, on another host, has stopped writing
)

// Record is what is known of a job. Its JSON is what `muster status --json` prints for one that has ended.
type Record struct {
	job.Report
	ExitCode *int      `json:"exit_code"` // null without a verdict
	State    State     `json:"state"`
	Name     string    `json:"name"`
	Mode     job.Mode  `json:"mode"`
	Size     int       `json:"size"`
	Nodes    int       `json:"nodes"`
	Leader   string    `json:"leader"`
	Command  []string  `json:"command"`
	Logs     string    `json:"logs"`
	Started  time.Time `json:"started"`
	Seconds  float64   `json:"seconds"` // for which it is known to have run
}

// version is that of a file. Every later release must read it, so a version only gains fields.
const version = 1

// file is what one agent knew at one moment.
type file struct {
	Version  int           `json:"version"`
	Writer   state.Process `json:"writer"`
	Node     int           `json:"node"`
	Term     int           `json:"term,omitempty"` // how many leaders came before its writer's
	Revision int           `json:"revision"`       // counts its writer's files
	Record   Record        `json:"record"`

	// As a reader finds them.
	wrote          time.Time
	alive, certain bool // of its writer
}

// encode adds a verdict to f, with its texts shortened until the file is small enough.
func (f file) encode(v job.Verdict) (json.RawMessage, error) {
	if n := len(v.Attempts); n > maxAttempts {
		v.Attempts = slices.Concat(v.Attempts[:1], v.Attempts[n-maxAttempts+1:])
	}
	if len(v.Ranks) > maxRanks {
		v.Ranks = nil
	}
	// What the job ended with, and each attempt's own lines, count for more than the details of earlier attempts.
	const weight = 16
	for size := maxFileSize / max(1, len(v.Attempts)); size > 0; size /= 2 {
		short := shorten(v, weight*size, weight*size)
		short.Attempts = nil
		for _, attempt := range v.Attempts {
			short.Attempts = append(short.Attempts, shorten(attempt, weight*size, size))
		}
		f.Record.Report = short.NewReport(f.Record.Job)
		f.Record.Command = firstLines(f.Record.Command, min(weight*size, maxFileSize/16))
		if data, err := json.Marshal(f); err != nil || len(data) <= maxFileSize {
			return data, err
		}
	}
	return nil, errors.New("the record is too large")
}

// shorten bounds the bytes of a verdict's lines, and of each of its details.
func shorten(v job.Verdict, lines, details int) job.Verdict {
	v.Lines, v.Stacks = firstLines(v.Lines, lines), firstLines(v.Stacks, details)
	if v.Culprit != nil && len(v.Culprit.Tail) > details {
		culprit := *v.Culprit
		culprit.Tail = ellipsis + strings.ToValidUTF8(culprit.Tail[len(culprit.Tail)-details:], "")
		v.Culprit = &culprit
	}
	return v
}

const ellipsis = "…"

func firstLines(lines []string, size int) []string {
	for i, line := range lines {
		if len(line) >= size {
			return append(slices.Clone(lines[:i]), strings.ToValidUTF8(line[:size], "")+ellipsis)
		}
		size -= len(line) + 1
	}
	return lines
}
