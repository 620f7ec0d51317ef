package framework

import (
	"path/filepath"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/engine"
)

// TensorRT is the framework's name in job.Spec. Only its stand-in asks for it.
const TensorRT = "trtllm"

const trtllmAddress = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"

var tensorRT = framework{
	name:      TensorRT,
	exclusive: true, // torchrun's variables would send it to a store that is not its own
	jobEnv: func(spec job.Spec, env []string, scratch string) []string {
		if spec.NodeRank != 0 || environ.Get(env, trtllmAddress) != "" {
			return env
		}
		return environ.With(env, trtllmAddress+"=ipc://"+filepath.Join(scratch, "trtllm"))
	},
	// Its task loses the variables of MPI and Slurm by their prefixes, the user's own settings included.
	driverEnv: func(env []string) []string {
		env, _ = engine.SplitMPI(env)
		return env
	},
}
