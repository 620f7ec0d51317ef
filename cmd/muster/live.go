package main

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/ssh"
	"github.com/muster/muster/internal/observe/history"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// liveCommand makes a command that takes a job as its one optional argument. If there is a recall, it gets the record
// of a job that has ended.
func liveCommand(command *cobra.Command, act func(context.Context, *client.Session) error, recall func(history.Record) error) *cobra.Command {
	command.Args, command.ValidArgsFunction = cobra.MaximumNArgs(1), completeJob
	command.RunE = func(_ *cobra.Command, args []string) error {
		name := strings.Join(args, "")
		found, err := client.Find(command.Context(), name)
		if err != nil && recall != nil && !errors.Is(err, client.ErrAmbiguous) {
			if record, ended := history.Find(name); ended {
				return failed(recall(record))
			}
		}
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
	}, nil)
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
