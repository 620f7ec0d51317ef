package main

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/collective/timing"
	"github.com/muster/muster/internal/collective/world"
)

func benchCommand() *cobra.Command {
	operation, sizes := "allreduce", []int(nil)
	command := &cobra.Command{
		Use:     "bench",
		Short:   "Time the collectives on the ranks that run it",
		Example: "  muster run -n 2 --bind cores muster bench --sizes 0,1024\n  srun -N 4 muster bench --op alltoall",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			const largest = 16 << 30
			if i := slices.IndexFunc(sizes, func(n int) bool { return n < 0 || n > largest || n%4 != 0 }); i >= 0 {
				return fmt.Errorf("--sizes %d: give bytes of float32, a multiple of 4 from 0 to %d", sizes[i], largest)
			}
			w, err := world.Find(command.Context())
			if err != nil {
				return failed(err)
			}
			defer w.Close()
			return failed(w.Explain(bench(command.Context(), w, operation, sizes, command.OutOrStdout())))
		},
	}
	command.Flags().Var(oneOf(&operation, timing.Operations()...), "op", "the operation to time")
	command.Flags().IntSliceVar(&sizes, "sizes", []int{0, 4, 1 << 10, 8 << 10, 64 << 10, 1 << 20, 8 << 20, 64 << 20},
		"bytes in a rank's largest buffer; 0 times the barrier")
	return command
}

func bench(ctx context.Context, w *world.World, operation string, sizes []int, out io.Writer) error {
	group, err := w.All().Open(ctx)
	if err != nil {
		return err
	}
	if w.Rank != 0 {
		out = io.Discard
	}
	fmt.Fprintf(out, "# float32 %s, world of %d; 0 bytes is the barrier\n", operation, w.Size)
	fmt.Fprintf(out, "# %-9s %13s %9s\n", "bytes", "microseconds", "GB/s")
	for _, size := range sizes {
		took, err := timing.Measure(ctx, group, operation, size)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "%-11d %13.3f %9.3f\n", size, took, float64(size)/took/1e3)
	}
	return nil
}
