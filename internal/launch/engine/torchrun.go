package engine

import "path"

// torchrun recognises a rank of torchrun, or of a script that sets its variables. MASTER_PORT belongs to torch's
// store, so it names the launch but is no address for the leader.
func torchrun(v *variables) Placement {
	if !v.has("RANK") || !v.has("WORLD_SIZE") {
		return Placement{}
	}
	p := v.place("torchrun", "RANK", "WORLD_SIZE")
	p.OneHost = v.get("GROUP_WORLD_SIZE") == "1"
	p.Job = v.job("torchrun", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
	// One-host jobs on hosts that share a home are all 127.0.0.1:29500. Their error files, which are
	// RANDOM/attempt_N/RANK/error.json, tell them apart.
	if file := v.get("TORCHELASTIC_ERROR_FILE"); p.Job != "" && path.Base(file) == "error.json" && p.OneHost {
		p.Job += "-" + path.Base(path.Join(file, "../../.."))
	}
	return p
}
