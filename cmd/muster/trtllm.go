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
	ranks := 0
	command := &cobra.Command{
		Use:     "trtllm-llmapi-launch TASK [ARGS]",
		Short:   "Run a TensorRT-LLM task once, with the ranks of -n, mpirun or srun as its workers",
		Example: "  muster trtllm-llmapi-launch -n 8 trtllm-serve MODEL --tp_size 8\n  srun --mpi=pmix muster trtllm-llmapi-launch trtllm-serve MODEL --tp_size 8",
		RunE:    func(_ *cobra.Command, args []string) error { return launchTensorRT(ranks, args) },
	}
	command.Flags().VarP(number(&ranks, 1, job.MaxRanksPerNode), "ranks", "n", "ranks on this machine, where no launcher starts them (default 1)")
	command.Flags().SetInterspersed(false)
	return command
}

func launchTensorRT(ranks int, task []string) (err error) {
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

	place, err := trtllmPlace()
	if err != nil {
		return err
	}
	own := 1 // the ranks that this muster starts
	if place.Count == 1 && !place.MPI {
		own = max(ranks, 1)
		f.Nodes, f.NodeRank, place.Count = 1, 0, own
	} else if ranks != 0 && ranks != place.Count {
		return fmt.Errorf("-n %d, but %s has started %d: leave it out", ranks, place.Engine, place.Count)
	}
	f.Gang().Ranks = place.Count

	os.Unsetenv(trtllmKey)
	var apps []job.App
	for range own {
		workspace, release, err := flashInferWorkspace(place)
		if err != nil {
			return failed(err)
		}
		defer release()
		env := append(workspace, "TLLM_SPAWN_PROXY_PROCESS=1", "tllm_mpi_size="+strconv.Itoa(place.Count))
		command := job.Command{Args: []string{"python3", "-m", trtllmWorker}, Env: env}
		if place.Index == 0 {
			command = leadTensorRT(&f.Spec, task, env, stopTimeout)
		}
		apps = append(apps, job.App{Command: command, Ranks: 1})
		place.Index++
	}
	f.Gang().Command = apps[0].Command
	if own > 1 {
		f.Gang().Command.Env, f.Gang().Apps = nil, apps
	}
	return f.launch()
}

// trtllmPlace says which of the launcher's ranks this muster starts.
func trtllmPlace() (place engine.Placement, err error) {
	env, nested := launch.Environment()
	if !nested {
		if place, err = engine.Detect(env); err != nil {
			return place, err
		}
	}
	if nested || place.StartsPods() { // the latter starts one process for each Pod, and no MPI world
		return engine.Placement{Count: 1}, nil
	}
	if place.Count == 0 {
		return place, fmt.Errorf("%s does not say how many ranks it started", place.Engine)
	}
	return place, nil
}

// leadTensorRT adds the task and the stopper to the job, and returns the command of rank 0, which serves them.
func leadTensorRT(spec *job.Spec, task, env []string, stopTimeout time.Duration) job.Command {
	key := make([]byte, 32)
	rand.Read(key)
	env = append(env, trtllmKey+"="+hex.EncodeToString(key))
	spec.Gang().Serves = job.DriverName
	stop := job.Command{Args: []string{"python3", "-m", trtllmLeader, "--action", "stop"}, Env: env}
	spec.Roles = append(spec.Roles,
		job.Role{Name: job.DriverName, Kind: job.Driver, Command: job.Command{Args: task, Env: env}},
		job.Role{Name: "stopper", Kind: job.Driver, Command: stop, After: job.DriverName, ShutdownTimeout: stopTimeout},
	)
	return job.Command{Args: []string{"python3", "-m", trtllmLeader}, Env: env}
}

func trtllmSeconds(key string, seconds int) (time.Duration, error) {
	if text := os.Getenv(key); text != "" {
		if err := number(&seconds, 1, 999_999).Set(text); err != nil {
			return 0, fmt.Errorf("%s=%s: %w", key, text, err)
		}
	}
	return time.Duration(seconds) * time.Second, nil
}
