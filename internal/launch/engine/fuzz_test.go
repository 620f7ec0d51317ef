package engine

import (
	"strings"
	"testing"
)

// FuzzDetect takes any environment, a variable to a word, and checks that a placement which comes of it can be used.
func FuzzDetect(f *testing.F) {
	for _, env := range []string{
		"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_NODELIST=n[1-4] SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_JOB_ID=1 " +
			"SLURM_STEP_ID=0 ENVIRONMENT=BATCH SLURM_GTIDS=0 SLURM_NODEID=0 SLURMD_NODENAME=n1",
		"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=a,b SLURM_GTIDS=0,1 CUDA_VISIBLE_DEVICES=0 PMI_FD=5",
		"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=job",
		"PMI_RANK=1 PMI_SIZE=2 PMI_FD=5 MPI_LOCALNRANKS=2",
		"PET_NODE_RANK=1 PET_NNODES=2:2 PET_MASTER_ADDR=[::1] PET_MASTER_PORT=1 MASTER_PORT=1",
		"LWS_WORKER_INDEX=1 LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS=a", "JOB_COMPLETION_INDEX=1 HOSTNAME=job-1",
		"RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1 TORCHELASTIC_RUN_ID=r",
	} {
		f.Add(env)
	}
	f.Fuzz(func(t *testing.T, words string) {
		env := strings.Fields(words)
		p, err := DetectRank(env)
		if err == nil && (p.Index < 0 || p.Count < 0 || p.Count > 0 && p.Index >= p.Count || p.PMIFD < -1 || strings.HasPrefix(p.FirstHost, "-")) {
			t.Errorf("%q gave %+v", env, p)
		}
		if p, err := Detect(WithoutLaunch(env)); p.MPI {
			t.Errorf("without its launch, %q gave %+v, %v", env, p, err)
		}
	})
}
