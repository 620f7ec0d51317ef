package engine

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// slurm recognises a task of srun. A batch script has SLURM_PROCID and SLURM_NTASKS too, although it runs once:
// only the step's variables tell them apart.
func slurm(v *variables) Placement {
	if !v.has("SLURM_STEP_NUM_TASKS") || !v.has("SLURM_PROCID") || interactive(v) {
		return Placement{}
	}
	hosts, _ := ParseHosts(v.get("SLURM_STEP_NODELIST"))
	if inheritedStep(v, hosts) {
		return Placement{}
	}
	p := v.place("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
	if v.has("SLURM_STEP_ID") {
		p.Job = v.job("slurm", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT")
	}
	p.OneHost = len(hosts) == 1
	if len(hosts) > 1 {
		p.FirstHost = hosts[0].Name
	}
	p.PMIFD = v.pmiFD()
	p.MPI = p.PMIFD >= 0 || v.has("PMIX_RANK") || v.has("PALS_RANKID")
	p.OneGPUPerTask = strings.Contains(v.get("SLURM_GTIDS"), ",") && v.oneGPU()
	return p
}

// inheritedStep recognises a batch script that was submitted from inside a step, whose variables sbatch copies. Slurm
// calls a script task 0, alone on its node; it is missed if the old step had a single task on this very node.
func inheritedStep(v *variables, hosts []Host) bool {
	if v.get("ENVIRONMENT") != "BATCH" || v.get("SLURM_GTIDS") != "0" || v.get("SLURM_NODEID") != "0" || len(hosts) == 0 {
		return false
	}
	// The hosts of a heterogeneous step are sorted by name, so node 0 may be any of them.
	here := slices.IndexFunc(hosts, func(h Host) bool { return h.Name == v.get("SLURMD_NODENAME") })
	return here < 0 || tasksOn(here, v.get("SLURM_STEP_TASKS_PER_NODE")) != "1"
}

// tasksOn picks one node's count from a list such as 2(x3),1.
func tasksOn(node int, counts string) string {
	for run := range strings.SplitSeq(counts, ",") {
		count, times, _ := strings.Cut(strings.TrimSuffix(run, ")"), "(x")
		nodes, _ := strconv.Atoi(times)
		node -= max(nodes, 1)
		if node < 0 {
			return count
		}
	}
	return ""
}

// interactive reports whether the step is a user's shell, in which a command runs once however many tasks there are.
func interactive(v *variables) bool {
	// salloc's shell is a step with one of the reserved ids, which some releases print as negative numbers.
	const lastOrdinaryStep = 0xfffffff0
	if step, _ := strconv.ParseInt(v.get("SLURM_STEP_ID"), 10, 64); step < 0 || step > lastOrdinaryStep {
		return true
	}
	return v.has("SLURM_PTY_PORT") && runsInShell(v.number("SLURM_TASK_PID", 1, os.Getpid()))
}

// runsInShell reports whether a task is a shell at a terminal, and this process one of its commands. No variable tells:
// those of --pty reach every task, and the steps that are started from the shell too. But only the task with the
// terminal leads a session, and only a shell with job control takes its commands out of its process group.
func runsInShell(task int) bool {
	if session, err := unix.Getsid(task); err == nil && session != task {
		return false
	}
	group := unix.Getpgrp()
	if session, _ := unix.Getsid(0); session == os.Getpid() && session != task { // a library's agent is in its owner's place
		group, _ = unix.Getpgid(os.Getppid())
	}
	return group != task
}
