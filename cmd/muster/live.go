package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/ssh"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

func psCommand() *cobra.Command {
	command := &cobra.Command{Use: "ps", Short: "List your live jobs", Args: cobra.NoArgs}
	asJSON := command.Flags().Bool("json", false, "print JSON")
	command.RunE = func(*cobra.Command, []string) error {
		state.Sweep()
		jobs := client.Jobs(command.Context())
		if *asJSON {
			return failed(printJobsJSON(jobs))
		}
		table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "JOB\tNAME\tMODE\tRANKS\tNODES\tLEADER\tAGE\tCOMMAND")
		for _, j := range jobs {
			name, host := printable.Line(j.Name), printable.Line(j.Host)
			if name == "" {
				name = "-"
			}
			if j.Err != nil {
				host += " (unreachable)"
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%d\t%s\t%s\t%.60s\n", j.Job, name, j.Mode, j.Size, j.Nodes, host,
				j.Age.Round(time.Second), printable.Line(strings.Join(j.Command, " ")))
		}
		return failed(table.Flush())
	}
	return command
}

// listedJob is an element of what `ps --json` prints. Fields that `status --json` has too are named as there.
type listedJob struct {
	Job       string   `json:"job"`
	Name      string   `json:"name"`
	Mode      job.Mode `json:"mode"`
	Size      int      `json:"size"`
	Nodes     int      `json:"nodes"`
	Leader    string   `json:"leader"`
	Seconds   float64  `json:"seconds"`
	Command   []string `json:"command"`
	Reachable bool     `json:"reachable"`
}

func printJobsJSON(jobs []client.Job) error {
	rows := []listedJob{}
	for _, j := range jobs {
		rows = append(rows, listedJob{j.Job, j.Name, j.Mode, j.Size, j.Nodes, j.Host, j.Age.Seconds(), append([]string{}, j.Command...), j.Err == nil})
	}
	return json.NewEncoder(os.Stdout).Encode(rows)
}

// liveCommand makes a command that takes a job as its one optional argument.
func liveCommand(command *cobra.Command, act func(context.Context, *client.Session) error) *cobra.Command {
	command.Args, command.ValidArgsFunction = cobra.MaximumNArgs(1), completeJob
	command.RunE = func(_ *cobra.Command, args []string) error {
		found, err := client.Find(command.Context(), strings.Join(args, ""))
		if err != nil {
			return failed(err)
		}
		session, err := found.Open(command.Context())
		if err != nil {
			return failed(err)
		}
		defer session.Close()
		return failed(act(command.Context(), session))
	}
	return command
}

func completeJob(command *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	for _, j := range client.Jobs(command.Context()) {
		names = append(names, j.Job)
		if j.Name != "" {
			names = append(names, j.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func stopCommand() *cobra.Command {
	return liveCommand(&cobra.Command{
		Use:   "stop [JOB]",
		Short: "End a job, and return when all of it is gone",
		Long: "End a job, and return when all of it is gone. A served pool first gets its grace period to finish " +
			"the tasks that are queued; any other job ends as on SIGTERM.",
	}, func(_ context.Context, session *client.Session) error {
		session.Send(wire.Frame{Message: proto.Stop{}})
		<-session.Done()
		if errors.Is(session.Err(), wire.ErrSilent) { // so nobody knows what is left of it
			return session.Err()
		}
		return nil
	})
}

func execCommand() *cobra.Command {
	command := &cobra.Command{
		Use:               "exec [flags] JOB PROGRAM [ARGS]",
		Short:             "Run a second gang in a live job's places",
		Example:           "  muster exec llm nvidia-smi",
		ValidArgsFunction: completeJob,
	}
	f := &jobFlags{Spec: job.NewSpec(job.Run)}
	f.rankFlags(command)
	command.RunE = func(_ *cobra.Command, args []string) (err error) {
		if len(args) == 0 {
			return errors.New("name a job, and a program to run")
		}
		name, args := args[0], args[1:]
		if len(args) > 0 && args[0] == "--" {
			args = args[1:]
		}
		if f.Gang().Command, err = program(args); err != nil {
			return err
		}
		if err := f.check(command); err != nil {
			return err
		}
		live, err := client.Find(command.Context(), name)
		if err != nil {
			return failed(err)
		}
		status, err := ssh.Exec(command.Context(), f.Spec, live)
		if err != nil {
			return failed(err)
		}
		return exit(status)
	}
	return command
}
