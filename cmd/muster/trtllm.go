package main

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/engine"
)

const (
	trtllmLeader = "tensorrt_llm.llmapi.mgmn_leader_node"
	trtllmWorker = "tensorrt_llm.llmapi.mgmn_worker_node"
	trtllmKey    = "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY"
)

func trtllmCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "trtllm-llmapi-launch TASK [ARGS]",
		Short:   "Run a TensorRT-LLM task once, with the ranks of mpirun or srun as its workers",
		Example: "  srun --mpi=pmix muster trtllm-llmapi-launch trtllm-serve MODEL --tp_size 8",
		RunE:    func(_ *cobra.Command, args []string) error { return launchTensorRT(args) },
	}
	command.Flags().SetInterspersed(false)
	return command
}

func launchTensorRT(task []string) (err error) {
	if len(task) == 0 || task[0] == "" {
		return errors.New("name a task to run")
	}
	if os.Getenv("TLLM_FAULT_TOLERANCE_SHARED_SECRET") != "" || os.Getenv("TLLM_FAULT_TOLERANCE_RANK") != "" {
		return errors.New("TLLM_FAULT_TOLERANCE_* asks for TensorRT-LLM's own supervisor: use its trtllm-llmapi-launch")
	}
	f := &jobFlags{Spec: job.NewSpec(job.Run)}
	f.Frameworks, f.Stdin, f.Label = []string{framework.TensorRT}, job.Process{}, "never"
	stopTimeout, err := trtllmSeconds("TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT", 120)
	if err != nil {
		return err
	}
	if f.Grace, err = trtllmSeconds("TLLM_LLMAPI_LAUNCH_TERM_GRACE_SECONDS", 5); err != nil {
		return err
	}
	f.FailGrace = f.Grace

	place := engine.Placement{Count: 1}
	if env, nested := launch.Environment(); !nested {
		if place, err = engine.Detect(env); err != nil {
			return err
		}
	}
	if place.StartsPods() { // it starts one process for each Pod, and no MPI world
		place = engine.Placement{Count: 1}
	}
	if place.Count == 0 {
		return fmt.Errorf("%s does not say how many ranks it started", place.Engine)
	}
	f.Gang().Ranks = place.Count
	if place.Count == 1 && !place.MPI {
		f.Nodes, f.NodeRank = 1, 0
	}

	workspace, release, err := flashInferWorkspace(place)
	if err != nil {
		return failed(err)
	}
	defer release()
	env := append(workspace, "TLLM_SPAWN_PROXY_PROCESS=1", "tllm_mpi_size="+strconv.Itoa(place.Count))

	os.Unsetenv(trtllmKey)
	f.Gang().Command = job.Command{Args: []string{"python3", "-m", trtllmWorker}, Env: env}
	if place.Index == 0 {
		key := make([]byte, 32)
		rand.Read(key)
		env = append(env, trtllmKey+"="+hex.EncodeToString(key))
		f.Gang().Command = job.Command{Args: []string{"python3", "-m", trtllmLeader}, Env: env}
		f.Gang().Serves = job.DriverName
		stop := job.Command{Args: []string{"python3", "-m", trtllmLeader, "--action", "stop"}, Env: env}
		f.Roles = append(f.Roles,
			job.Role{Name: job.DriverName, Kind: job.Driver, Command: job.Command{Args: task, Env: env}},
			job.Role{Name: "stopper", Kind: job.Driver, Command: stop, After: job.DriverName, ShutdownTimeout: stopTimeout},
		)
	}
	return f.launch()
}

func trtllmSeconds(key string, seconds int) (time.Duration, error) {
	if text := os.Getenv(key); text != "" {
		if err := number(&seconds, 1, 999_999).Set(text); err != nil {
			return 0, fmt.Errorf("%s=%s: %w", key, text, err)
		}
	}
	return time.Duration(seconds) * time.Second, nil
}
