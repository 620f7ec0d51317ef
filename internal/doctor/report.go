// Package doctor tells whether some machines can run a job.
//
// It is itself an ordinary job, with one rank under each agent, so it starts in whatever way a real job would. The first
// rank on each machine gathers facts (machine.go, software.go, links.go), and rank 0 collects them (rank.go). judge.go
// turns facts into findings and does no I/O; text.go writes the report for people.
package doctor

import (
	"encoding/json"
	"io"
	"slices"
)

// Request is what the user asks about: a job with these flags.
type Request struct {
	JSON    bool   `json:",omitempty"`
	Ranks   int    `json:",omitempty"`
	Role    string `json:",omitempty"` // one of those that have the Ranks between them
	PerNode string `json:",omitempty"`
	Spares  int    `json:",omitempty"`
	Slots   []int  `json:",omitempty"` // of each agent, if a host list gave any
}

// Report is all that was found. Its JSON form is public.
type Report struct {
	OK       bool      `json:"ok"` // no finding is a problem
	Machines []Machine `json:"machines"`
	Links    []Link    `json:"links"`
	Findings []Finding `json:"findings"`
}

// Machine is what a job's ranks would find on one machine.
type Machine struct {
	Host    string `json:"host"`
	Address string `json:"address"`
	Agents  int    `json:"agents"`
	Ranks   int    `json:"ranks"`

	StateFolder string `json:"state_folder"`
	StateShared bool   `json:"state_shared"` // with the leader's machine

	CPUs         int    `json:"cpus"`
	GPUs         []GPU  `json:"gpus"`
	Memory       int64  `json:"memory_bytes"`
	OOMGroup     bool   `json:"oom_group"`
	SharedMemory int64  `json:"shm_free_bytes"`
	OpenFiles    int64  `json:"open_files"`
	LockedMemory int64  `json:"locked_memory_bytes"`
	AddressSpace int64  `json:"address_space_bytes"`
	RDMA         bool   `json:"rdma"`
	Ptrace       Ptrace `json:"ptrace"`

	Muster string `json:"muster"`
	Python string `json:"python"`
	Torch  string `json:"torch"`
	Driver string `json:"driver"`
}

// unlimited is the value of a limit that is not set.
const unlimited = -1

// GPU is one that a rank may use.
type GPU struct {
	Address  string `json:"address"`
	NUMANode int    `json:"numa_node"`
}

// Ptrace says which of the user's processes one of them may trace.
type Ptrace string

const (
	ptraceAll         Ptrace = "all"
	ptraceDescendants Ptrace = "descendants"
	ptraceNone        Ptrace = "none"
)

// Link is the way from one machine to the next, as muster's collectives find it.
type Link struct {
	From      string  `json:"from"`
	To        string  `json:"to"`
	Latency   float64 `json:"latency_seconds"`
	Bandwidth float64 `json:"bytes_per_second"`
}

// facts is what one machine tells rank 0. Each error is empty if there was none.
type facts struct {
	Machine
	Nodes   []int // the agents that run there
	PerNode int   // what --per-node comes to
	Link    *Link // to the next machine

	PerNodeError, StateError, LinkError, StoreError string
	PythonError                                     string // a Python is there, but did not run
	TorchError                                      string // torch cannot use the GPUs
	TorchForCPU                                     bool
}

// Finding is something that is wrong on some machines.
type Finding struct {
	Level  Level    `json:"level"`
	Check  string   `json:"check"`
	Hosts  []string `json:"hosts"` // none if it concerns the job as a whole
	What   string   `json:"what"`
	Remedy string   `json:"remedy"`
}

// Level is how much a finding matters.
type Level string

const (
	Problem Level = "problem" // it would fail a job
	Warning Level = "warning" // it fails some jobs, slows them, or takes a feature away
)

// newReport has no nil slices, so that JSON has no null in place of a list.
func newReport() Report {
	return Report{OK: true, Machines: []Machine{}, Links: []Link{}, Findings: []Finding{}}
}

// add merges a finding with an equal one of other hosts.
func (r *Report) add(f Finding) {
	r.OK = r.OK && f.Level != Problem
	if i := slices.IndexFunc(r.Findings, func(old Finding) bool { return old.Check == f.Check && old.What == f.What }); i >= 0 {
		r.Findings[i].Hosts = append(r.Findings[i].Hosts, f.Hosts...)
		return
	}
	f.Hosts = append([]string{}, f.Hosts...)
	r.Findings = append(r.Findings, f)
}

// Write prints the report for people, or as one line of JSON.
func (r Report) Write(out io.Writer, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(out).Encode(r)
	}
	_, err := io.WriteString(out, r.text())
	return err
}
