package main

import (
	"encoding/json"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/doctor"
	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/engine"
	"github.com/muster/muster/internal/wire/proto"
)

// doctorStartTimeout is short, because agents that cannot meet are what the user most needs to hear of.
const doctorStartTimeout = 10 * time.Second

func doctorCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "doctor [flags]",
		Short:   "Check that these machines can run a job",
		Example: "  srun -N 4 muster doctor --per-node gpu\n  muster doctor --hosts a,b --json\n  muster run --check 'muster doctor' train.py",
		Args:    cobra.NoArgs,
	}
	f, request := newDoctorFlags(command)
	command.RunE = func(*cobra.Command, []string) error {
		if err := f.check(command); err != nil {
			return err
		}
		// Whether a machine has GPUs is a finding. A value that is wrong everywhere is an error of usage.
		if _, err := launch.PerNode(f.PerNode, os.Environ()); err != nil && f.PerNode != "gpu" {
			return err
		}
		f.becomeDoctor(request)
		os.Unsetenv(proto.EnvWarm)
		return f.launchWith(func(id string, v job.Verdict, console *output.Console) {
			// An engine merges the agents' output, and the one that waited for this one gives the report.
			strayed := id == "" && v.Reason == job.ReasonTimeout && f.Nodes == 0 && f.hosts == nil
			if report, ok := doctor.Unfinished(v); ok && !strayed {
				report.Write(console.Out.Plain(), request.JSON)
			} else if v.Reason != job.ReasonRank {
				console.Say(v.Lines...)
			}
		})
	}
	return command
}

func newDoctorFlags(command *cobra.Command) (*jobFlags, *doctor.Request) {
	f, request := &jobFlags{Spec: job.NewSpec(job.Run)}, new(doctor.Request)
	f.Name, f.StartTimeout = "doctor", doctorStartTimeout
	command.Flags().SortFlags = false
	command.Flags().BoolVar(&request.JSON, "json", false, "print the report as one line of JSON")
	f.placementFlags(command)
	f.roleFlags(command)
	return f, request
}

// becomeDoctor moves the flags that count ranks into the request, which leaves one rank under each agent, spares too.
func (f *jobFlags) becomeDoctor(request *doctor.Request) {
	request.Ranks, request.Role, request.PerNode, request.Spares = f.Ranks(), job.Shown(f.Gang().Name), f.PerNode, f.Spares
	f.Roles, f.Until, f.PerNode, f.Spares, f.ReplaceTimeout = job.NewSpec(job.Run).Roles, "", "", 0, 0
	if slices.ContainsFunc(f.hosts, func(h engine.Host) bool { return h.Slots > 0 }) {
		for i := range f.hosts {
			request.Slots = append(request.Slots, f.hosts[i].Slots)
			f.hosts[i].Slots = 0
		}
	}
	argument, _ := json.Marshal(request)
	// A keeper starts the rank, so this path is that machine's muster, wherever it is installed.
	f.Gang().Command.Args = []string{"/proc/self/exe", "doctor-rank", string(argument)}
	f.Label, f.Stdin, f.NoInspect = "never", job.Process{}, true
}

// doctorRankCommand is the program of the doctor's job.
func doctorRankCommand() *cobra.Command {
	return &cobra.Command{Use: "doctor-rank REQUEST", Hidden: true, Args: cobra.ExactArgs(1), RunE: func(command *cobra.Command, args []string) error {
		var request doctor.Request
		if err := json.Unmarshal([]byte(args[0]), &request); err != nil {
			return err
		}
		ok, err := doctor.Rank(command.Context(), request, doctor.Software{Muster: buildVersion(), Python: python()}, os.Stdout)
		if err != nil {
			return failed(errors.New(err.Error())) // with its cause, the status could be ExitProblem
		}
		if !ok {
			return exit(doctor.ExitProblem)
		}
		return nil
	}}
}
