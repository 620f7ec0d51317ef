package engine

import (
	"net"
	"strconv"
	"strings"
)

// DefaultPort is where the leader listens when the engine names its host but no port.
const DefaultPort = 29650

// kubeflow reads the defaults that Kubeflow Trainer sets for torchrun's flags.
func kubeflow(v *variables) Placement {
	if !v.has("PET_NODE_RANK") {
		return Placement{}
	}
	p := v.place("kubernetes", "PET_NODE_RANK", "")
	if nodes := v.get("PET_NNODES"); nodes != "" {
		least, most, isRange := strings.Cut(nodes, ":")
		p.Count, _ = strconv.Atoi(least)
		if p.Count < 1 || isRange && least != most {
			v.fail("PET_NNODES", "is not one fixed number of nodes")
		}
		v.checkIndex(p, "PET_NODE_RANK", "PET_NNODES")
	}
	p.PerNode = v.get("PET_NPROC_PER_NODE")
	port := v.number("PET_MASTER_PORT", 1, DefaultPort)
	if port > 65535 {
		v.fail("PET_MASTER_PORT", "is not a port")
	}
	// Kubeflow's older operator also gives that port to torch's store.
	if v.get("MASTER_PORT") == strconv.Itoa(port) {
		port = DefaultPort
	}
	p.Leader = address(v.get("PET_MASTER_ADDR"), port)
	return p
}

func leaderWorkerSet(v *variables) Placement {
	if !v.has("LWS_WORKER_INDEX") {
		return Placement{}
	}
	p := v.place("kubernetes", "LWS_WORKER_INDEX", "LWS_GROUP_SIZE")
	p.Leader = address(v.get("LWS_LEADER_ADDRESS"), DefaultPort)
	return p
}

// indexedJob recognises a Pod of an Indexed Job or a JobSet. No variable tells their size or their Service, which
// is taken to have the Job's name.
func indexedJob(v *variables) Placement {
	if !v.has("JOB_COMPLETION_INDEX") {
		return Placement{}
	}
	p := v.place("kubernetes", "JOB_COMPLETION_INDEX", "")
	if job, ok := strings.CutSuffix(v.get("HOSTNAME"), "-"+strconv.Itoa(p.Index)); ok {
		p.Leader = address(job+"-0."+job, DefaultPort)
	}
	return p
}

func address(host string, port int) string {
	if host == "" {
		return ""
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(port))
}
