package engine

import (
	"slices"
	"strings"
	"testing"
)

const (
	batch = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_NODELIST=n[1-2] "
	step  = batch + "SLURM_STEP_ID=2 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 "
	first = step + "ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_GTIDS=0 SLURM_NODEID=0 SLURMD_NODENAME=n1 SLURM_STEP_NODELIST=n[1-4] SLURM_STEP_TASKS_PER_NODE=1(x4) "
	ompi  = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=ns "
	mpich = "PMI_RANK=1 PMI_SIZE=2 PMI_FD=6 MPI_LOCALNRANKS=2 "
	torch = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=h MASTER_PORT=5 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 "
)

func TestDetect(t *testing.T) {
	alone := Placement{Count: 1, PMIFD: -1}
	task := Placement{Engine: "slurm", Index: 3, Count: 4, Job: "slurm-7-2", PMIFD: -1}
	with := func(p Placement, change func(*Placement)) Placement { change(&p); return p }
	for name, c := range map[string]struct {
		env  string
		want Placement
	}{
		"shell":                   {"HOME=/h PMI_RANK=", alone},
		"torchrun":                {torch, alone},
		"sbatch":                  {batch, alone},
		"sbatch from a step":      {first + "SLURM_STEP_TASKS_PER_NODE=4", alone},
		"sbatch from a wide step": {first + "SLURMD_NODENAME=n4 SLURM_STEP_TASKS_PER_NODE=1(x3),2", alone},
		"sbatch from afar":        {first + "SLURMD_NODENAME=n9", alone},
		"srun in sbatch":          {first, with(task, func(p *Placement) { p.Index, p.FirstHost = 0, "n1" })},
		"a signed special step":   {step + "SLURM_STEP_ID=-6", alone},
		"salloc's shell":          {step + "SLURM_STEP_ID=4294967290", alone},
		"plain Pod":               {"KUBERNETES_SERVICE_HOST=k HOSTNAME=web-0", alone},
		"srun":                    {step, task},
		"heterogeneous step": {first + "SLURMD_NODENAME=n3 SLURM_STEP_NODELIST=n[1-3] SLURM_STEP_TASKS_PER_NODE=2(x2),1",
			with(task, func(p *Placement) { p.Index, p.FirstHost = 0, "n1" })},
		"one node":       {step + "SLURM_STEP_NODELIST=n1 SLURM_GTIDS=3 CUDA_VISIBLE_DEVICES=0", with(task, func(p *Placement) { p.OneHost = true })},
		"two nodes":      {step + "SLURM_STEP_NODELIST=n[08-09]", with(task, func(p *Placement) { p.FirstHost = "n08" })},
		"requeued":       {step + "SLURM_RESTART_COUNT=1", with(task, func(p *Placement) { p.Job += "-1" })},
		"pmi2":           {step + "PMI_FD=9 PMI_RANK=3 PMI_SIZE=4", with(task, func(p *Placement) { p.MPI, p.PMIFD = true, 9 })},
		"srun on a Cray": {step + "PALS_RANKID=3", with(task, func(p *Placement) { p.MPI = true })},
		"a GPU each":     {step + "SLURM_GTIDS=2,3 CUDA_VISIBLE_DEVICES=0", with(task, func(p *Placement) { p.OneGPUPerTask = true })},
		"Open MPI in Slurm": {step + ompi,
			Placement{Engine: "openmpi", Index: 1, Count: 2, Job: "openmpi-ns", MPI: true, PMIFD: -1}},
		"Hydra in Slurm": {step + mpich,
			Placement{Engine: "hydra", Index: 1, Count: 2, OneHost: true, MPI: true, PMIFD: 6}},
		"Hydra by port": {"PMI_PORT=h:1 PMI_ID=1 MPI_LOCALNRANKS=2",
			Placement{Engine: "hydra", Index: 1, MPI: true, PMIFD: -1}},
		"Flux in Slurm": {step + "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_ID=f1 PMI_RANK=1 PMI_FD=5",
			Placement{Engine: "flux", Index: 1, Count: 2, Job: "flux-f1", MPI: true, PMIFD: 5}},
		"PALS": {"PALS_RANKID=1 PALS_APID=a",
			Placement{Engine: "pals", Index: 1, Job: "pals-a", MPI: true, PMIFD: -1}},
		"jsrun": {ompi + "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 LSB_JOBID=8",
			Placement{Engine: "jsrun", Index: 1, Count: 2, Job: "jsrun-ns-8", MPI: true, PMIFD: -1}},
		"MVAPICH": {"MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2",
			Placement{Engine: "mvapich", Index: 1, Count: 2, MPI: true, PMIFD: -1}},
		"Indexed Job": {"JOB_COMPLETION_INDEX=1 HOSTNAME=a-b-1",
			Placement{Engine: "kubernetes", Index: 1, Leader: "a-b-0.a-b:29650", PMIFD: -1}},
		"LeaderWorkerSet": {"LWS_WORKER_INDEX=1 LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS=fd00::1",
			Placement{Engine: "kubernetes", Index: 1, Count: 2, Leader: "[fd00::1]:29650", PMIFD: -1}},
		"Kubeflow": {"JOB_COMPLETION_INDEX=0 PET_NODE_RANK=1 PET_NNODES=2:2 PET_MASTER_ADDR=m PET_MASTER_PORT=5 PET_NPROC_PER_NODE=auto",
			Placement{Engine: "kubernetes", Index: 1, Count: 2, Leader: "m:5", PerNode: "auto", PMIFD: -1}},
	} {
		if got, err := Detect(strings.Fields(c.env)); got != c.want || err != nil {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
		}
	}
}

func TestBadValuesAreNamed(t *testing.T) {
	for _, env := range []string{
		step + "SLURM_PROCID=4", step + "SLURM_STEP_NUM_TASKS=0", ompi + "OMPI_COMM_WORLD_RANK=-1", mpich + "PMI_FD=x",
		"PET_NODE_RANK=0 PET_NNODES=1:4", "PET_NODE_RANK=0 PET_MASTER_PORT=70000", torch + "WORLD_SIZE=99999999999",
	} {
		entries := strings.Fields(env)
		key, _, _ := strings.Cut(entries[len(entries)-1], "=")
		if _, err := DetectRank(entries); err == nil || !strings.HasPrefix(err.Error(), key+"=") {
			t.Errorf("%s: got %v", env, err)
		}
	}
}

func TestLaunchesHaveTheirOwnNames(t *testing.T) {
	local := torch + "GROUP_WORLD_SIZE=1 TORCHELASTIC_ERROR_FILE="
	job := func(env string) string {
		p, _ := DetectRank(strings.Fields(env))
		return p.Job
	}
	seen := map[string]bool{"": true}
	for _, env := range []string{
		step, step + "SLURM_STEP_ID=3", step + torch, torch + "MASTER_PORT=6", torch + "TORCHELASTIC_RESTART_COUNT=1",
		local + "/t/a/attempt_0/0/error.json", local + "/t/b/attempt_0/0/error.json",
		ompi + "OMPI_MCA_orte_precondition_transports=a", ompi + "OMPI_MCA_orte_precondition_transports=b",
	} {
		if seen[job(env)] {
			t.Errorf("%s: the name %q is taken", env, job(env))
		}
		seen[job(env)] = true
	}
	if !seen[job(local+"/t/a/attempt_0/1/error.json")] {
		t.Error("two ranks of one torchrun disagree")
	}
}

func TestWithoutLaunch(t *testing.T) {
	stay := strings.Fields("SLURM_JOB_ID=7 SLURM_NODELIST=n[1-2] SLURM_CONF=c SLURM_STEPMGR=n1 UCX_TLS=t KMP_AFFINITY=a I_MPI_FABRICS=f " +
		"OMPI_MCA_btl=b OMPI_ALLOW_RUN_AS_ROOT=1 PMIX_MCA_gds=g MPICH_ASYNC_PROGRESS=1 TORCH_NCCL_BLOCKING_WAIT=1 RANKING=1 FLUX_MODEL=m FLUX_JOB_TMPDIR=t")
	launch := strings.Fields(step + ompi + mpich + torch + "SLURM_STEPID=2 OMPI_MCA_ess=x HYDI_CONTROL_FD=7 PRTE_LAUNCHED=1 PALS_RANKID=1 FLUX_JOB_ID=f")
	if got := WithoutLaunch(append(launch, stay[2:]...)); !slices.Equal(got, stay) {
		t.Errorf("got %q", got)
	}
}

func TestSplitMPI(t *testing.T) {
	clean, mpi := SplitMPI(strings.Fields("A=PMI_ PMI_FD=3 UCX_TLS=t MINE=1 MINE2=1 MPIX=1"), "MINE")
	if got := strings.Join(clean, " ") + " | " + strings.Join(mpi, " "); got != "A=PMI_ MINE2=1 MPIX=1 | PMI_FD=3 UCX_TLS=t MINE=1" {
		t.Errorf("got %s", got)
	}
}
