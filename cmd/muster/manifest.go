package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/manifest"
)

func manifestCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "manifest --image IMAGE [flags] -- run|drive|serve [ARGS]",
		Short:   "Print Kubernetes objects that run a muster command, with a fresh secret",
		Example: "  muster manifest --image trainer:1 --gpus 8 -- run --nodes 4 --per-node gpu train.py | kubectl apply -f -",
	}
	var options manifest.Options
	flags := command.Flags()
	flags.SetInterspersed(false)
	flags.Var(text(&options.Image, "IMAGE"), "image", "the container image, which has muster on its PATH")
	flags.Var(number(&options.GPUs, 0, job.MaxRanksPerNode), "gpus", "NVIDIA GPUs for each Pod")
	command.RunE = func(_ *cobra.Command, args []string) error {
		if options.Image == "" {
			return errors.New("manifest needs --image")
		}
		if err := describe(&options, args); err != nil {
			return err
		}
		return manifest.Write(os.Stdout, options)
	}
	return command
}

// describe reads the muster command that the Pods are to run. Without --nodes there is a Pod for every --gpus
// ranks, or else for each rank, and one for each spare.
func describe(options *manifest.Options, args []string) error {
	if len(args) == 0 || !slices.Contains([]string{"run", "drive", "serve", "doctor"}, args[0]) {
		return errors.New("name the command for the Pods: run, drive, serve or doctor, with its arguments")
	}
	inner, isDoctor := &cobra.Command{}, args[0] == "doctor"
	var f *jobFlags
	if isDoctor {
		f, _ = newDoctorFlags(inner)
	} else {
		f = newJobFlags(job.Mode(args[0]), inner)
	}
	if err := inner.Flags().Parse(args[1:]); err != nil {
		return err
	}
	for _, name := range []string{"hosts", "hostfile", "node-rank", "leader"} {
		if inner.Flags().Changed(name) {
			return fmt.Errorf("--%s has no place in a manifest: Kubernetes starts the agents", name)
		}
	}
	restarts := f.Gang().MaxRestarts
	if err := f.makeRoles(inner.Flags().Changed); err != nil {
		return err
	}
	switch {
	case isDoctor && inner.Flags().NArg() > 0:
		return errors.New("doctor runs no program")
	case isDoctor && !inner.Flags().Changed("start-timeout"): // Pods wait for their machines and their image
		args = append(slices.Clone(args), "--start-timeout="+job.NewSpec(job.Run).StartTimeout.String())
	case !isDoctor:
		if _, err := f.commands(inner.Flags().Args()); err != nil {
			return err
		}
	}
	perPod := max(options.GPUs, 1)
	options.Nodes = cmp.Or(f.Nodes, max((f.Ranks()+perPod-1)/perPod, 1)+f.Spares)
	if f.TakesLateNodes() {
		options.Replacements = max(restarts*len(f.Gangs()), 1) + f.Spares
	}
	options.Name, options.Args, options.Grace = f.Name, args, f.Grace
	if host, _, _ := net.SplitHostPort(f.HTTP); host != "" && !net.ParseIP(host).IsUnspecified() {
		return fmt.Errorf("--http %s: the Pods' probes come from outside, so give only a port, as in :9090", f.HTTP)
	}
	options.HTTPPort = f.httpPort
	return nil
}
