package framework

import (
	"path/filepath"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/engine"
)

const trtllmAddress = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"

// JobEnv adds what the frameworks expect in every child of an agent. scratch is a private folder that goes with the
// job, however that ends.
func JobEnv(spec job.Spec, env []string, scratch string) []string {
	if !uses(spec, TensorRT) || spec.NodeRank != 0 || environ.Get(env, trtllmAddress) != "" {
		return env
	}
	return environ.With(env, trtllmAddress+"=ipc://"+filepath.Join(scratch, "trtllm"))
}

// DriverEnv removes what the frameworks do not expect in a driver. TensorRT-LLM's task loses the variables of MPI and
// Slurm by the family, the user's own settings included.
func DriverEnv(spec job.Spec, env []string) []string {
	if uses(spec, TensorRT) {
		env, _ = engine.SplitMPI(env)
	}
	return env
}
