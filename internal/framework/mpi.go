package framework

import (
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
)

// CheckMPI refuses an Open MPI program that has no MPI world to join. Open MPI does not speak PMI-1: each rank
// would run alone, as rank 0 of 1, and succeed.
func CheckMPI(view job.LocalView, program job.Command) *job.Failed {
	if view.Size == 1 || view.EngineMPI || !slices.Contains(proc.Libraries(program), "libmpi.so.40") {
		return nil
	}
	return new(job.Fail(job.ExitUsage, fmt.Sprintf(
		"%s is built with Open MPI, whose ranks need its own launcher to find each other; use: mpirun -n %d muster run %s",
		program.Args[0], view.Size, strings.Join(program.Args, " "))))
}
