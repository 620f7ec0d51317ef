package muster

import (
	"os"

	"github.com/muster/muster/internal/launch/engine"
)

// SplitMPIEnv parts this process's environment, as KEY=VALUE, into the variables of MPI libraries and their
// launchers, along with any extraKeys, and the rest. A child that gets only the rest comes up as an MPI world of one.
func SplitMPIEnv(extraKeys ...string) (clean, mpi []string) {
	return engine.SplitMPI(os.Environ(), extraKeys...)
}
