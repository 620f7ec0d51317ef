package framework

import (
	"slices"
	"strings"
	"testing"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
)

func specFor(mode job.Mode, framework string) job.Spec {
	spec := job.NewSpec(mode)
	spec.Frameworks = []string{framework}
	return spec
}

// lastRank is the second rank on the second of two machines.
func lastRank(framework string) Rank {
	return Rank{Rank: 3, Spec: specFor(job.Run, framework), LocalView: job.LocalView{
		Share: job.Share{First: 2, Count: 2, LocalSize: 2, HostRank: 1}, Size: 4, Hosts: 2,
		Leader: "10.0.0.1", Root: "10.0.0.1", Addr: "10.0.0.2", Addrs: []string{"10.0.0.1", "10.0.0.1", "10.0.0.2", "10.0.0.2"},
		Ports: map[string]int{paddlePort: 1001, kvPort: 1002, mindSporePort: 1003, jaxPort: 1004},
	}}
}

func TestVariables(t *testing.T) {
	alone := lastRank("jax")
	alone.Rank, alone.Share, alone.Hosts, alone.Root = 0, job.Share{Count: 1, LocalSize: 1}, 1, "127.0.0.1"

	for _, c := range []struct {
		name        string
		rank        Rank
		given, want string // a variable that is wanted empty may be unset
	}{
		{"paddle on CPUs", lastRank("paddle"), "CUDA_VISIBLE_DEVICES= PADDLE_TRAINER_ID=9",
			"PADDLE_DISTRI_BACKEND=gloo FLAGS_selected_gpus= PADDLE_TRAINER_ID=3 PADDLE_RANK_IN_NODE=1 RANK=3 " +
				"PADDLE_MASTER=10.0.0.1:1001 MUSTER_KV_ENDPOINT=10.0.0.1:1002 PADDLE_CURRENT_ENDPOINT=10.0.0.2:6171 " +
				"PADDLE_TRAINER_ENDPOINTS=10.0.0.1:6170,10.0.0.1:6171,10.0.0.2:6170,10.0.0.2:6171"},
		{"paddle on GPUs", lastRank("paddle"), "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b", "PADDLE_DISTRI_BACKEND= FLAGS_selected_gpus=1"},
		{"paddle with a GPU for each task", lastRank("paddle"), "CUDA_VISIBLE_DEVICES=GPU-b", "FLAGS_selected_gpus=0"},
		{"paddle with the user's backend", lastRank("paddle"), "CUDA_VISIBLE_DEVICES= PADDLE_DISTRI_BACKEND=bkcl",
			"PADDLE_DISTRI_BACKEND=bkcl FLAGS_selected_xpus=1"},
		{"mindspore", lastRank(MindSpore), "MS_ROLE=MS_SCHED",
			"MS_ROLE=MS_WORKER MS_NODE_ID=3 DEVICE_ID=1 MS_WORKER_NUM=4 MS_SCHED_PORT=1003 MS_WORKER_IP=10.0.0.2 MS_TOPO_TIMEOUT="},
		{"jax with a GPU for each rank", lastRank("jax"), "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b OMPI_MCA_orte_hnp_uri=real",
			"JAX_COORDINATOR_ADDRESS=10.0.0.1:1004 JAX_COORDINATOR_BIND_ADDRESS= JAX_LOCAL_DEVICE_IDS= " +
				"OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_MCA_orte_hnp_uri=real"},
		{"jax alone on its machine", alone, "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b",
			"JAX_LOCAL_DEVICE_IDS=0,1 JAX_COORDINATOR_BIND_ADDRESS=127.0.0.1:1004"},
	} {
		env := c.rank.Command(job.Command{Env: strings.Fields(c.given)}).Env
		for variable := range strings.FieldsSeq(c.want) {
			if key, want, _ := strings.Cut(variable, "="); environ.Get(env, key) != want {
				t.Errorf("%s: %s is %q, want %q", c.name, key, environ.Get(env, key), want)
			}
		}
	}
}

func TestSchedulerCommand(t *testing.T) {
	for _, c := range []struct {
		mode          job.Mode
		program, want []string
	}{
		{job.Run, []string{"/env/bin/python3.12", "train.py"}, []string{"/env/bin/python3.12", "-c", schedulerScript}},
		{job.Run, []string{"bash", "train.sh"}, []string{"bash", "train.sh"}},
		{job.Serve, []string{"./worker"}, []string{"python3", "-c", schedulerScript}},
	} {
		r := lastRank(MindSpore)
		r.Spec = specFor(c.mode, MindSpore)
		r.Gang = *r.Spec.Gang()
		got := r.Sidecar(job.Command{Args: c.program, Env: []string{"PMIX_RANK=0"}})
		if !slices.Equal(got.Args, c.want) {
			t.Errorf("for %q the scheduler is %q, want %q", c.program, got.Args, c.want)
		}
		if environ.Get(got.Env, "PMIX_RANK") != "" || environ.Get(got.Env, "MS_TOPO_TIMEOUT") != "-1" {
			t.Errorf("for %q the scheduler has %q", c.program, got.Env)
		}
	}
}

func TestPaddleRefusesIPv6(t *testing.T) {
	_, err := Serve(Site{Spec: specFor(job.Run, "paddle"), Host: "127.0.0.1", Addrs: []string{"fd00::1"}})
	if err == nil || !strings.Contains(err.Error(), "IPv6") {
		t.Errorf("got %v", err)
	}
}
