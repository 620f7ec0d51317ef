// Package status describes a live job, as JSON, tables, stacks and metrics. It does no I/O but write to the
// writers that it is given. All text that came from a rank is made printable on the way out.
package status

import (
	"time"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
)

// Status is a job at one moment. Its JSON is what `muster status --json` prints.
type Status struct {
	Version    int      `json:"version"`
	Job        string   `json:"job"`
	Name       string   `json:"name"`
	Mode       job.Mode `json:"mode"`
	Age        Seconds  `json:"seconds"`
	Attempt    int      `json:"attempt"`
	Recoveries int      `json:"recoveries"`
	Nodes      int      `json:"nodes"`
	Size       int      `json:"size"`
	Healthy    bool     `json:"healthy"`
	Ready      bool     `json:"ready"`
	Diagnosis  string   `json:"diagnosis"`
	Pool       *Pool    `json:"pool"`           // null unless the job is one
	Roles      []Role   `json:"roles,omitzero"` // if the job has named ones
	Ranks      []Rank   `json:"ranks"`
}

// Pool counts a pool's tasks.
type Pool struct {
	Unfinished int    `json:"unfinished_tasks"`
	Submitted  uint64 `json:"submitted_tasks"`
	Failed     uint64 `json:"failed_tasks"`
}

// State is what a rank's processes are doing.
type State string

const (
	Running     State = "running"
	Sleeping    State = "sleeping"
	Stopped     State = "stopped"
	Exited      State = "exited"
	Unreachable State = "unreachable" // its agent does not answer
)

// Rank is one rank, with the processes that it has started.
type Rank struct {
	Role       string  `json:"role,omitzero"`
	Rank       int     `json:"rank"`
	Host       string  `json:"host"`
	PID        int     `json:"pid"`
	State      State   `json:"state"`
	ExitCode   *int    `json:"exit_code"`
	CPU        float64 `json:"cpu"` // CPUs kept busy just now
	CPUTime    Seconds `json:"cpu_seconds"`
	Memory     int64   `json:"memory_bytes"`
	Silent     Seconds `json:"silent_seconds"` // since its last output, or its start
	Task       string  `json:"task"`
	Wait       *Wait   `json:"wait"`
	SpinningIn string  `json:"spinning_in"`     // the communication library that takes all its CPU time, if one does
	Breakpoint string  `json:"breakpoint"`      // file:line, while it is in pdb
	At         string  `json:"at"`              // its main thread's place in the program, as in "data.py:14", if the hook tells
	Unseen     string  `json:"unseen"`          // why its collectives cannot be seen
	Awaited    Seconds `json:"awaited_seconds"` // how long the others have lately waited for it
	Lately     Seconds `json:"-"`               // out of how long
	Straggler  bool    `json:"straggler"`
	Stack      string  `json:"stack,omitempty"`
	Crash      *Crash  `json:"crash,omitempty"` // only agents send it, to the leader
}

// Crash is a traceback that is the last thing that a live rank has printed.
type Crash struct {
	Tail string
	Ago  time.Duration
}

// WaitKind is what a rank can be seen to wait in.
type WaitKind string

const (
	InBarrier    WaitKind = "barrier"
	InCollective WaitKind = "collective"
	ForKey       WaitKind = "key"
)

// Wait is what a rank waits for.
type Wait struct {
	Kind WaitKind `json:"kind"`
	What string   `json:"what"` // as in "a barrier"
	// For is who it waits for, where that is known, folded as in "2,5-7".
	For      string  `json:"for"`
	Seconds  Seconds `json:"seconds"`
	Site     string  `json:"site"`     // where it was called, as in "train.py:88", if that is known
	Mismatch string  `json:"mismatch"` // what other ranks have called instead

	Call    string      `json:"-"` // tells apart the collectives of different groups
	Missing job.RankSet `json:"-"` // For, where the diagnosis is made
	Outside bool        `json:"-"` // it is for another role
	AtExit  bool        `json:"-"` // a process may wait here in order to exit
}

// String completes "it waits".
func (w Wait) String() string {
	if w.Kind == ForKey {
		return "for " + printable.Line(w.What)
	}
	return "in " + printable.Line(w.What) + AtSite(w.Site)
}

// AtSite follows the name of a call.
func AtSite(site string) string {
	if site == "" {
		return ""
	}
	return " (" + printable.Line(site) + ")"
}

// Seconds is a duration as JSON and metrics have it.
type Seconds float64

// Since is the time that has passed.
func Since(t time.Time) Seconds { return Seconds(time.Since(t).Round(time.Millisecond).Seconds()) }

// Duration converts back.
func (s Seconds) Duration() time.Duration { return time.Duration(float64(s) * float64(time.Second)) }

func (s Seconds) String() string { return s.Duration().Truncate(time.Second).String() }
