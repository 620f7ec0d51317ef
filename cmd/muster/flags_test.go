package main

import (
	"io"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/job"
)

// FuzzFlags gives a text to every flag of run and of torchrun that does not name a file. What is accepted must be fit
// for the timers, the ports and the plan.
func FuzzFlags(f *testing.F) {
	for _, seed := range []string{
		"1", "1.5m", "0", "-1", "2:4", "20000-20100", "0,2-3", "0:1,1:3", "10.0.0.0/8,::1", "[::1]:80", "a,n[1-2]:4", "paddle,jax",
		"join_timeout=5,is_host=y", "keep_alive_interval=2000000h,keep_alive_max_attempt=2", "SIGTERM,SIGINT",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		try := func(flags *pflag.FlagSet, spec *job.Spec) {
			flags.SetOutput(io.Discard)
			flags.VisitAll(func(flag *pflag.Flag) {
				before, gang := *spec, *spec.Gang()
				defer func() { *spec, *spec.Gang() = before, gang }()
				if strings.HasSuffix(flag.Name, "file") || flag.Value.Set(text) != nil {
					return
				}
				if min(spec.StartTimeout, spec.NodeTimeout/10) <= 0 || min(spec.Grace, spec.FailGrace, spec.HangTimeout, spec.LastCall) < 0 ||
					spec.Ports.First > spec.Ports.Last || spec.Ports.Last > 65535 || spec.Gang().Ranks > job.MaxRanks || spec.Nodes > job.MaxNodes ||
					min(spec.Gang().Ranks, spec.Nodes, spec.Gang().MaxRestarts, spec.Ports.First) < 0 {
					t.Errorf("--%s %q gave %+v", flag.Name, text, *spec)
				}
			})
		}
		run, torchrun := new(cobra.Command), new(cobra.Command)
		try(run.Flags(), &newJobFlags(job.Run, run).Spec)
		try(torchrun.Flags(), &newTorchrunFlags(torchrun.Flags()).Spec)
	})
}
