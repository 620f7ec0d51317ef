package engine

import (
	"crypto/sha256"
	"fmt"
)

// mpiTask places a task of a launcher that always offers an MPI world.
func (v *variables) mpiTask(engine, rankKey, sizeKey, localSizeKey string) Placement {
	if !v.has(rankKey) {
		return Placement{}
	}
	p := v.place(engine, rankKey, sizeKey)
	p.MPI = true
	local := v.number(localSizeKey, 1, -1)
	p.OneHost, p.OneGPUPerTask = local == p.Count, local > 1 && v.oneGPU()
	return p
}

func openMPI(v *variables) Placement {
	p := v.mpiTask("openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
	p.Job = v.job("openmpi", "PMIX_NAMESPACE")
	// Version 4's namespace is a 16-bit hash, which concurrent jobs can share. Its transport key is random, and is
	// hashed because the name gets shown.
	if key := v.get("OMPI_MCA_orte_precondition_transports"); key != "" && p.Job != "" {
		sum := sha256.Sum256([]byte(key))
		p.Job += fmt.Sprintf("-%x", sum[:4])
	}
	return p
}

// jsrun also sets Open MPI's variables.
func jsrun(v *variables) Placement {
	p := v.mpiTask("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE")
	p.Job = v.job("jsrun", "PMIX_NAMESPACE", "LSB_JOBID")
	return p
}

// hydra is the mpiexec of MPICH and Intel MPI. Others set the PMI variables too; the local count is its own.
func hydra(v *variables) Placement {
	switch {
	case !v.has("MPI_LOCALNRANKS"):
		return Placement{}
	case v.has("PMI_PORT") && v.has("PMI_ID"): // mpiexec -pmi-port, which does not tell the size
		return v.mpiTask("hydra", "PMI_ID", "", "MPI_LOCALNRANKS")
	case !v.has("PMI_RANK"):
		return Placement{}
	}
	p := v.mpiTask("hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
	p.PMIFD = v.pmiFD()
	return p
}

// barePMI takes any other launcher that serves PMI-1 for Hydra, whose protocol that is.
func barePMI(v *variables) Placement {
	if !v.has("PMI_FD") || !v.has("PMI_RANK") {
		return Placement{}
	}
	p := v.mpiTask("hydra", "PMI_RANK", "PMI_SIZE", "")
	p.PMIFD = v.pmiFD()
	return p
}

func mvapich(v *variables) Placement {
	p := v.mpiTask("mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
	p.Job = v.job("mvapich", "MPIRUN_ID", "MPIRUN_HOST")
	return p
}

func flux(v *variables) Placement {
	if !v.has("FLUX_TASK_RANK") {
		return Placement{}
	}
	p := v.place("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE")
	// An id is unique only within one instance of Flux; the path also names the enclosing ones.
	p.Job = v.job("flux", "FLUX_JOB_ID_PATH")
	if p.Job == "" {
		p.Job = v.job("flux", "FLUX_JOB_ID")
	}
	p.PMIFD = v.pmiFD()
	p.MPI = p.PMIFD >= 0 || v.has("PMIX_RANK") || v.has("PALS_RANKID")
	p.OneGPUPerTask = p.Count > v.number("FLUX_JOB_NNODES", 1, p.Count) && v.oneGPU()
	return p
}

// pals is the mpiexec of HPE Cray systems. There srun sets its variables too, for the sake of Cray's MPI.
func pals(v *variables) Placement {
	if v.has("SLURM_STEP_NUM_TASKS") && v.get("SLURM_PROCID") == v.get("PALS_RANKID") {
		return Placement{}
	}
	p := v.mpiTask("pals", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_SIZE")
	p.Job = v.job("pals", "PALS_APID")
	return p
}
