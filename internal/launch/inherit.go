package launch

import (
	"fmt"
	"os"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/pmix"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Environment returns the variables that a new job starts from, and whether this process runs inside another job,
// whose engine is then none of its business.
func Environment() (env []string, nested bool) {
	env = os.Environ()
	id := environ.Get(env, proto.EnvJob)
	if !client.Submitted() {
		return env, id != ""
	}
	stale := []string{proto.EnvJob, proto.EnvSocket, "MASTER_PORT"}
	if environ.Get(env, "TORCHELASTIC_RUN_ID") == id { // else a torchrun has set them anew
		stale = append(stale, "RANK", "WORLD_SIZE")
	}
	// Slurm's and Hydra's PMI servers set these anew, each with one more of its own.
	if environ.Get(env, "PMI_JOBID") == "" && environ.Get(env, "MPI_LOCALNRANKS") == "" {
		stale = append(stale, "PMI_FD", "PMI_RANK", "PMI_SIZE")
	}
	// So does Open MPI, for which muster passes with JAX.
	if environ.Get(env, "OMPI_UNIVERSE_SIZE") == "" {
		stale = append(stale, "OMPI_COMM_WORLD_RANK")
	}
	if pmix.IsOurs(environ.Get(env, "PMIX_NAMESPACE")) {
		stale = append(stale, "PMIX_NAMESPACE", "PMIX_RANK")
	}
	return environ.Without(env, stale...), false
}

// takeWarm applies the variable that stands for --warm.
func takeWarm(spec *job.Spec, env []string) error {
	switch value := environ.Get(env, proto.EnvWarm); value {
	case "", "0":
	case "1":
		spec.Warm = true
	default:
		return fmt.Errorf("%s=%s: give 1 or 0", proto.EnvWarm, value)
	}
	return nil
}
