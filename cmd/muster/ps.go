package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/history"
	"github.com/muster/muster/internal/wire/client"
)

// listedJob is an element of what `ps --json` prints. Fields that `status --json` has too are named as there.
type listedJob struct {
	Job       string        `json:"job"`
	Name      string        `json:"name"`
	Mode      job.Mode      `json:"mode"`
	Size      int           `json:"size"`
	Nodes     int           `json:"nodes"`
	Leader    string        `json:"leader"`
	Seconds   float64       `json:"seconds"`
	Command   []string      `json:"command"`
	Reachable bool          `json:"reachable"`
	Started   time.Time     `json:"started"`
	State     history.State `json:"state"`
	ExitCode  *int          `json:"exit_code"`

	outcome string
}

func psCommand() *cobra.Command {
	command := &cobra.Command{Use: "ps", Short: "List your live jobs, or ended ones too", Args: cobra.NoArgs}
	asJSON := command.Flags().Bool("json", false, "print JSON")
	all := command.Flags().Bool("all", false, "list ended jobs too")
	command.RunE = func(*cobra.Command, []string) error {
		state.Sweep()
		jobs := []listedJob{}
		for _, j := range client.Jobs(command.Context()) {
			jobs = append(jobs, listedJob{
				Job: j.Job, Name: j.Name, Mode: j.Mode, Size: j.Size, Nodes: j.Nodes, Leader: j.Host, Seconds: j.Age.Seconds(),
				Command: append([]string{}, j.Command...), Reachable: j.Err == nil, Started: time.Now().Add(-j.Age), State: history.Running,
			})
		}
		if *all {
			jobs = withEnded(jobs)
		}
		if *asJSON {
			return failed(json.NewEncoder(os.Stdout).Encode(jobs))
		}
		return failed(printJobs(jobs, *all))
	}
	return command
}

// withEnded adds the history to the live jobs. A job that does not answer may be known there to have ended.
func withEnded(jobs []listedJob) []listedJob {
	for _, r := range history.Load() {
		at := slices.IndexFunc(jobs, func(j listedJob) bool { return j.Job == r.Job })
		if at >= 0 && (jobs[at].Reachable || r.State == history.Running) {
			continue
		}
		jobs = append(slices.DeleteFunc(jobs, func(j listedJob) bool { return j.Job == r.Job }), listedJob{
			Job: r.Job, Name: r.Name, Mode: r.Mode, Size: r.Size, Nodes: r.Nodes, Leader: r.Leader, Seconds: r.Seconds,
			Command: append([]string{}, r.Command...), Started: r.Started, State: r.State, ExitCode: r.ExitCode, outcome: r.Outcome(),
		})
	}
	slices.SortStableFunc(jobs, func(a, b listedJob) int { return a.Started.Compare(b.Started) })
	return jobs
}

func printJobs(jobs []listedJob, all bool) error {
	table, heading := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0), "AGE"
	if all {
		heading = "STARTED\tTIME\tSTATE"
	}
	fmt.Fprintf(table, "JOB\tNAME\tMODE\tRANKS\tNODES\tLEADER\t%s\tCOMMAND\n", heading)
	for _, j := range jobs {
		times := []string{time.Duration(j.Seconds * float64(time.Second)).Round(time.Second).String()}
		silent := j.State == history.Running && !j.Reachable
		switch {
		case all && silent:
			j.outcome = "unreachable"
		case silent:
			j.Leader += " (unreachable)"
		}
		if all {
			times = []string{j.Started.Local().Format("2006-01-02 15:04"), times[0], cmp.Or(j.outcome, string(j.State))}
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%d\t%s\t%s\t%.60s\n", printable.Line(j.Job), cmp.Or(printable.Line(j.Name), "-"),
			printable.Line(string(j.Mode)), j.Size, j.Nodes, printable.Line(j.Leader), strings.Join(times, "\t"),
			printable.Line(strings.Join(j.Command, " ")))
	}
	return table.Flush()
}
