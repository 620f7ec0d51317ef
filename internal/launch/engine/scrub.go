package engine

import (
	"slices"
	"strings"
)

// In these lists of variables a final * stands for any text.
var (
	// mpiVariables is TensorRT-LLM's list, which callers of SplitMPI expect to the letter.
	mpiVariables = []string{
		"OMPI_*", "PMIX_*", "PMI_*", "SLURM_*", "MPI_*", "UCX_*", "I_MPI_*", "HYDRA_*", "KMP_*", "MPICH_*", "MV2_*", "CRAY_*",
	}

	// membership is what launchers set to make a process one of their tasks.
	membership = []string{
		// torchrun
		"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE",
		"ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_*",
		"PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT",
		// Open MPI
		"OMPI_COMM_WORLD_*", "OMPI_WORLD_*", "OMPI_UNIVERSE_SIZE", "OMPI_APP_CTX_NUM_PROCS", "OMPI_NUM_APP_CTX",
		"OMPI_FIRST_RANKS", "OMPI_COMMAND", "OMPI_ARGV", "OMPI_FILE_LOCATION", "OMPI_TOOL_NAME", "OMPI_VERSION",
		"OMPI_PARENT_PORT", "OMPI_MCA_schizo",
		"OMPI_MCA_orte_*", "OMPI_MCA_ess*", "OMPI_MCA_pmix", "OMPI_MCA_initial_wdir", "OMPI_MCA_num_procs",
		"OMPI_MCA_cpu_type", "OMPI_MCA_mpi_oversubscribe", "OMPI_MCA_shmem_RUNTIME_QUERY_hint", "PMIX_*", "PRTE_*",
		// Hydra, with Intel's additions
		"PMI_*", "HYDI_*", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME",
		"I_MPI_HYDRA_UUID", "I_MPI_INFO_*", "I_MPI_PIN_INFO", "I_MPI_PIN_MAPPING", "I_MPI_PMI_LIBRARY",
		// MVAPICH, PALS, Flux, jsrun
		"MV2_COMM_WORLD_*", "MV2_NUM_NODES_IN_JOB", "MV2_NODE_ID", "MPIRUN_*", "MPISPAWN_*", "PALS_*",
		"FLUX_JOB_*", "FLUX_TASK_*", "FLUX_PMI_*", "FLUX_KVS_NAMESPACE", "JSM_*",
		// A Slurm step and its tasks. The allocation's variables stay, as in the shell of salloc; but not its task
		// counts, which frameworks take as the sign that they are a task.
		"SLURM_STEP_*", "SLURM_STEPID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_TASK_PID",
		"SLURM_NTASKS*", "SLURM_NPROCS", "SLURM_SRUN_COMM_*", "SLURM_LAUNCH_NODE_IPADDR", "SLURM_MPI_TYPE",
		"SLURM_PMI*", "SLURM_PTY_*", "SLURM_CPU_BIND*", "SLURM_MEM_BIND*", "SLURM_DISTRIBUTION",
	}

	// settings are those within the patterns above that users set, or that their scripts need.
	settings = []string{
		"PMIX_MCA_*", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX", "PRTE_MCA_*", "PRTE_PREFIX", "PRTE_ALLOW_RUN_AS_ROOT*",
		"OMPI_MCA_orte_base_help_aggregate", "OMPI_MCA_orte_tmpdir_base", "FLUX_JOB_TMPDIR",
	}
)

// SplitMPI splits env into the variables of MPI libraries and their launchers, with any extraKeys, and the rest.
func SplitMPI(env []string, extraKeys ...string) (clean, mpi []string) {
	// Never nil, which os/exec takes for the whole environment of this process.
	clean, mpi = []string{}, []string{}
	for _, entry := range env {
		if key, _, _ := strings.Cut(entry, "="); matches(mpiVariables, key) || slices.Contains(extraKeys, key) {
			mpi = append(mpi, entry)
		} else {
			clean = append(clean, entry)
		}
	}
	return clean, mpi
}

// WithoutLaunch returns a copy of env without what makes a process a member of a launch, so that MPI comes up as
// a world of one. Unlike SplitMPI it keeps tuning variables and those of a Slurm allocation.
func WithoutLaunch(env []string) []string {
	kept := make([]string, 0, len(env))
	for _, entry := range env {
		if key, _, _ := strings.Cut(entry, "="); !matches(membership, key) || matches(settings, key) {
			kept = append(kept, entry)
		}
	}
	return kept
}

func matches(patterns []string, key string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		prefix, open := strings.CutSuffix(pattern, "*")
		return key == pattern || open && strings.HasPrefix(key, prefix)
	})
}
