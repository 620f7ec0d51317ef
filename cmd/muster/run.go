package main

import (
	"errors"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/agent"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/ssh"
	"github.com/muster/muster/internal/wire/proto"
)

func runCommand() *cobra.Command {
	return jobCommand(job.Run, &cobra.Command{
		Use:   "run [flags] PROGRAM [ARGS]",
		Short: "Run a program on every rank",
		Example: "  muster run -n 4 train.py\n  srun muster run --per-node gpu train.py\n  muster run --hosts a,b -n 16 ./solver\n" +
			"  muster run --role 'trainer=4 train.py' --role 'generator=2 generate.py' --until trainer",
	})
}

func driveCommand() *cobra.Command {
	return jobCommand(job.Drive, &cobra.Command{
		Use:     "drive [flags] DRIVER [ARGS]",
		Short:   "Run a driver once, with the ranks as its pool of warm workers",
		Example: "  muster drive -n 4 generate.py",
	})
}

func serveCommand() *cobra.Command {
	return jobCommand(job.Serve, &cobra.Command{
		Use:     "serve [flags] [WORKER]",
		Short:   "Keep the ranks as a pool for drivers that come and go",
		Example: "  muster serve -n 4 --name llm python -m muster.worker",
	})
}

func jobCommand(mode job.Mode, command *cobra.Command) *cobra.Command {
	f := newJobFlags(mode, command)
	command.RunE = func(_ *cobra.Command, args []string) (err error) {
		if err := f.check(command); err != nil {
			return err
		}
		commands, err := f.commands(args)
		for i := range f.Roles {
			if words := commands[f.Roles[i].Name]; words != nil && err == nil {
				f.Roles[i].Command, err = program(words)
			}
		}
		if err != nil {
			return err
		}
		return f.launch()
	}
	return command
}

func newJobFlags(mode job.Mode, command *cobra.Command) *jobFlags {
	f := &jobFlags{Spec: job.NewSpec(mode)}
	f.placementFlags(command)
	f.roleFlags(command)
	f.rankFlags(command)
	return f
}

// launch runs the job, and returns its status as an error.
func (f *jobFlags) launch() error { return f.launchWith(launch.Announcer(f.Spec)) }

func (f *jobFlags) launchWith(conclude launch.Conclusion) error {
	if f.secret == nil {
		f.secret = launch.EnvSecret()
	}
	os.Unsetenv(proto.EnvSecret)
	if f.hosts != nil {
		return exit(ssh.Run(f.Spec, f.hosts, f.ssh, conclude))
	}
	return exit(launch.Main(f.Spec, f.secret, conclude))
}

func program(args []string) (job.Command, error) {
	if len(args) == 0 || args[0] == "" {
		return job.Command{}, errors.New("name a program to run")
	}
	if strings.HasSuffix(args[0], ".py") {
		return pythonScript(args)
	}
	return job.Command{Args: args}, nil
}

// agentCommand is what muster runs on other hosts.
func agentCommand() *cobra.Command {
	command := &cobra.Command{Use: agent.Subcommand, Hidden: true, Args: cobra.NoArgs}
	greet := command.Flags().Bool("greet", false, "mark where the frames begin")
	command.RunE = func(*cobra.Command, []string) error { return exit(ssh.Agent(*greet)) }
	return command
}
