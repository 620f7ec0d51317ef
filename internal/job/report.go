package job

import (
	"cmp"
	"encoding/json"
)

// Report is what --report writes.
type Report struct {
	Version int    `json:"version"`
	Job     string `json:"job"`
	reportedVerdict
	Ranks    []reportedProcess `json:"ranks"`
	Attempts []reportedAttempt `json:"attempts"`
}

type reportedAttempt struct {
	Role    string `json:"role,omitzero"`
	Attempt int    `json:"attempt"`
	reportedVerdict
	Replaced []int `json:"replaced"`
}

type reportedVerdict struct {
	ExitCode int              `json:"exit_code"`
	Reason   Reason           `json:"reason"`
	Message  []string         `json:"message"`
	Culprit  *reportedCulprit `json:"culprit"`
	Stacks   []string         `json:"stacks"`
}

type reportedProcess struct {
	Role     string  `json:"role,omitzero"`
	Rank     *int    `json:"rank"` // null for the driver or a sidecar
	Host     string  `json:"host"`
	PID      *int    `json:"pid"`
	ExitCode *int    `json:"exit_code"` // null for a rank that was lost, or hung
	Signal   *int    `json:"signal"`
	Seconds  float64 `json:"seconds"`
	Stopped  bool    `json:"stopped"`
}

type reportedCulprit struct {
	reportedProcess
	StderrTail string `json:"stderr_tail"`
}

// Report is the verdict as the JSON of a [Report].
func (v Verdict) Report(job string) []byte {
	data, _ := json.MarshalIndent(v.NewReport(job), "", "  ") // plain numbers and strings cannot fail
	return append(data, '\n')
}

// NewReport describes the verdict of a job.
func (v Verdict) NewReport(job string) Report {
	report := Report{1, job, v.reported(), []reportedProcess{}, []reportedAttempt{}}
	for _, attempt := range v.Attempts {
		report.Attempts = append(report.Attempts, reportedAttempt{Shown(attempt.Role), attempt.Attempt, attempt.reported(), append([]int{}, attempt.Replaced...)})
	}
	for _, exit := range v.Ranks {
		report.Ranks = append(report.Ranks, exit.reported())
	}
	return report
}

func (v Verdict) reported() reportedVerdict {
	r := reportedVerdict{
		ExitCode: v.ExitCode, Reason: cmp.Or(v.Reason, ReasonOK),
		Message: append([]string{}, v.Lines...), Stacks: append([]string{}, v.Stacks...),
	}
	if v.Culprit != nil {
		r.Culprit = &reportedCulprit{v.Culprit.reported(), v.Culprit.Tail}
	}
	return r
}

func (e Exit) reported() reportedProcess {
	role := Shown(e.Role)
	if e.Rank == Nobody {
		role = ""
	}
	return reportedProcess{
		Role: role, Rank: when(e.Rank >= 0, e.Rank), Host: e.Host, PID: when(!e.Lost, e.PID), ExitCode: when(!e.Lost && !e.Hung, e.Status()),
		Signal: when(e.Signal != 0, int(e.Signal)), Seconds: e.Ran.Seconds(), Stopped: e.Stopped,
	}
}

func when(known bool, value int) *int {
	if !known {
		return nil
	}
	return &value
}
