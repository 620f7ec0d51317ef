package status

import (
	"bufio"
	"fmt"
	"io"
	"strings"
)

// WriteMetrics writes Prometheus's text format. Its client library would add milliseconds to every launch.
func (s Status) WriteMetrics(w io.Writer) error {
	out := bufio.NewWriter(w)
	family := func(name, kind, help string) {
		fmt.Fprintf(out, "# HELP muster_%s %s\n# TYPE muster_%[1]s %[3]s\n", name, help, kind)
	}
	single := func(name, kind, help string, value any) {
		family(name, kind, help)
		fmt.Fprintf(out, "muster_%s %v\n", name, value)
	}
	perRank := func(name, kind, help string, value func(Rank) any) {
		family(name, kind, help)
		for _, r := range s.Ranks {
			role := ""
			if r.Role != "" {
				role = "role=" + label(r.Role) + ","
			}
			fmt.Fprintf(out, "muster_%s{%srank=\"%d\",host=%s} %v\n", name, role, r.Rank, label(r.Host), value(r))
		}
	}
	perRole := func(name, kind, help string, value func(Role) any) {
		family(name, kind, help)
		for _, r := range s.Roles {
			fmt.Fprintf(out, "muster_%s{role=%s} %v\n", name, label(r.Name), value(r))
		}
	}

	family("job_info", "gauge", "Names the job.")
	fmt.Fprintf(out, "muster_job_info{id=%s,name=%s,mode=%s} 1\n", label(s.Job), label(s.Name), label(string(s.Mode)))
	single("healthy", "gauge", "1 unless a rank has failed or the pool is broken.", flag(s.Healthy))
	single("ready", "gauge", "1 when the ranks run, or the pool takes clients.", flag(s.Ready))
	single("uptime_seconds", "gauge", "Time since the leader started.", float64(s.Age))
	single("nodes", "gauge", "Agents in the job.", s.Nodes)
	single("ranks", "gauge", "Ranks in the job.", s.Size)
	single("restarts_total", "counter", "Attempts after the first.", s.Attempt)
	single("recoveries_total", "counter", "Those of them in which only the dead ranks were replaced.", s.Recoveries)
	if p := s.Pool; p != nil {
		single("tasks_total", "counter", "Tasks submitted.", p.Submitted)
		single("tasks_failed_total", "counter", "Tasks that raised on some rank, or were interrupted.", p.Failed)
		single("tasks_unfinished", "gauge", "Tasks queued or running.", p.Unfinished)
	}
	if s.Roles != nil {
		perRole("role_ranks", "gauge", "Ranks in the role.", func(r Role) any { return r.Size })
		perRole("role_ready", "gauge", "1 when the role's ranks run, or its pool takes clients.", func(r Role) any { return flag(r.Ready) })
		perRole("role_restarts_total", "counter", "The role's attempts after the first.", func(r Role) any { return r.Attempt })
		perRole("role_recoveries_total", "counter", "Those of them in which only the dead ranks were replaced.", func(r Role) any { return r.Recoveries })
	}
	perRank("rank_up", "gauge", "1 while the rank is running or sleeping.", func(r Rank) any { return flag(r.State == Running || r.State == Sleeping) })
	perRank("rank_cpu_seconds_total", "counter", "CPU time of the rank and its descendants.", func(r Rank) any { return float64(r.CPUTime) })
	perRank("rank_memory_bytes", "gauge", "Resident memory of the rank and its descendants.", func(r Rank) any { return r.Memory })
	perRank("rank_silent_seconds", "gauge", "Time since the rank's last output.", func(r Rank) any { return float64(r.Silent) })
	perRank("rank_wait_seconds", "gauge", "How long the rank has been in its present wait.", func(r Rank) any {
		if r.Wait == nil {
			return 0
		}
		return float64(r.Wait.Seconds)
	})
	perRank("rank_awaited_seconds", "gauge", "How long the others have waited for the rank in the last minute.", func(r Rank) any { return float64(r.Awaited) })
	perRank("rank_straggler", "gauge", "1 while the rank keeps slowing the others.", func(r Rank) any { return flag(r.Straggler) })
	return out.Flush()
}

func flag(b bool) int {
	if b {
		return 1
	}
	return 0
}

func label(value string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(strings.ToValidUTF8(value, "\uFFFD")) + `"`
}
