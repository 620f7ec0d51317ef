package framework

import (
	"strconv"
	"strings"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/environ"
)

const jaxPort = "jax" // rank 0 hosts the coordinator there

var jax = framework{
	name: "jax", optional: true,
	serve:    func(s *Services) error { return s.hold(jaxPort, 0) },
	command:  withEnv(Rank.jaxEnv),
	rootPort: always(jaxPort),
}

// jaxEnv lets jax.distributed.initialize() do without arguments. JAX has no variables of its own for the rank and the
// size: it takes them from the first launcher that it recognises. That is Open MPI, which it knows by the mere presence
// of one variable.
func (r Rank) jaxEnv(env []string) []string {
	env = environ.With(env,
		"JAX_COORDINATOR_ADDRESS="+r.rootEndpoint(jaxPort),
		number("OMPI_COMM_WORLD_RANK", r.Rank), number("OMPI_COMM_WORLD_SIZE", r.Size),
		number("OMPI_COMM_WORLD_LOCAL_RANK", r.Local()), number("OMPI_COMM_WORLD_LOCAL_SIZE", r.LocalSize),
	)
	// From JAX 0.12, an OMPI_VERSION of 5 or more has it ask mpi4py instead.
	env = environ.WithDefaults(environ.Without(env, "OMPI_VERSION"), "OMPI_MCA_orte_hnp_uri=")
	if r.Hosts == 1 {
		env = environ.WithDefaults(env, "JAX_COORDINATOR_BIND_ADDRESS="+r.rootEndpoint(jaxPort))
	}
	// Left alone, JAX takes only the device that has the number of the local rank.
	if gpus, err := host.GPUs(env); err == nil && (r.LocalSize == 1 || gpus == 1) {
		devices := make([]string, gpus)
		for i := range devices {
			devices[i] = strconv.Itoa(i)
		}
		env = environ.WithDefaults(env, "JAX_LOCAL_DEVICE_IDS="+strings.Join(devices, ","))
	}
	return env
}
