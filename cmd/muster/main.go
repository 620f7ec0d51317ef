// Command muster starts a gang of ranks on one machine or many, runs work on them, and ends them cleanly.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/wire/proto"
)

func main() {
	launch.Internal()
	os.Exit(exitStatus(rootCommand().Execute()))
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "muster",
		Short:         "Start a gang of ranks, run work on them, and end them cleanly",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	addVersionFlag(root)
	root.AddGroup(
		&cobra.Group{ID: "start", Title: "Start a job:"},
		&cobra.Group{ID: "live", Title: "Act on a live job:"},
		&cobra.Group{ID: "rank", Title: "Inside a job:"},
	)
	addCommands(root, "start", runCommand(), driveCommand(), serveCommand(), doctorCommand(), manifestCommand())
	addCommands(root, "live", psCommand(), statusCommand(), stacksCommand(), debugCommand(), execCommand(), stopCommand())
	addCommands(root, "rank", barrierCommand(), kvCommand(), benchCommand())
	addCommands(root, "", versionCommand(), agentCommand(), attachCommand(), sidecarCommand(), doctorRankCommand())
	addDropIns(root)
	return root
}

func addCommands(root *cobra.Command, group string, commands ...*cobra.Command) {
	for _, command := range commands {
		command.GroupID = group
		root.AddCommand(command)
	}
}

// exit is an error that has been reported already, with this status.
type exit int

func (e exit) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// failure is an error of a command that was used correctly. Any other error is one of usage.
type failure struct{ error }

func failed(err error) error {
	if err == nil {
		return nil
	}
	return failure{err}
}

func exitStatus(err error) int {
	if status, reported := errors.AsType[exit](err); reported || err == nil {
		return int(status)
	}
	fmt.Fprintln(os.Stderr, "muster:", printable.Line(strings.Join(strings.Fields(err.Error()), " ")))
	f, isFailure := errors.AsType[failure](err)
	if !isFailure {
		return job.ExitUsage
	}
	switch reply, _ := errors.AsType[proto.Error](f.error); reply.Kind {
	case proto.KindTimeout:
		return job.ExitTimeout
	case proto.KindRankDied:
		return 1
	}
	return job.ExitInternal
}
