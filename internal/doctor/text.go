package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/diagnose/printable"
)

// mostShown bounds the lists in a line, so that the text of a large cluster fits a screen. JSON has all.
const mostShown = 4

func (r Report) text() string {
	var lines []string
	if len(r.Machines) > 0 {
		lines = append(r.table(), "")
	}
	for _, f := range r.Findings {
		where := ""
		if len(f.Hosts) > 0 {
			where = " on " + names(f.Hosts)
		}
		what := strings.Split(f.What, "\n")
		lines = append(lines, fmt.Sprintf("%s%s: %s", f.Level, where, what[0]))
		for _, more := range what[1:] {
			lines = append(lines, "  "+more)
		}
		for remedy := range strings.SplitSeq(f.Remedy, "\n") {
			lines = append(lines, "  remedy: "+remedy)
		}
	}
	if r.OK {
		lines = append(lines, "ok: "+count(len(r.Machines), "machine")+" can run a job")
	}
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(printable.Line(line) + "\n")
	}
	return text.String()
}

// table has a row for each fact, which names hosts only where they differ.
func (r Report) table() (lines []string) {
	row := func(name, text string) { lines = append(lines, fmt.Sprintf("%-14s %s", name, text)) }
	fact := func(name string, value func(Machine) string) {
		groups := groupHosts(r.Machines, value)
		if len(groups) == 1 {
			row(name, cmp.Or(groups[0].value, "none"))
			return
		}
		var parts []string
		for _, g := range groups {
			parts = append(parts, cmp.Or(g.value, "none")+" on "+names(g.hosts))
		}
		row(name, strings.Join(abridged(parts), "; "))
	}

	var machines []string
	for _, m := range r.Machines {
		machines = append(machines, fmt.Sprintf("%s (%s)", m.Host, m.Address))
	}
	row("machines", names(machines))
	if len(r.Links) > 0 {
		row("network", r.network())
	}
	separate := slices.ContainsFunc(r.Machines, func(m Machine) bool { return !m.StateShared })
	fact("state folder", func(m Machine) string {
		switch {
		case len(r.Machines) == 1:
			return m.StateFolder
		case separate:
			return m.StateFolder + ", separate"
		}
		return m.StateFolder + ", shared"
	})
	fact("ranks", func(m Machine) string { return fmt.Sprint(m.Ranks) })
	fact("CPUs", func(m Machine) string { return fmt.Sprint(m.CPUs) })
	fact("GPUs", describeGPUs)
	fact("memory", func(m Machine) string { return size(m.Memory) })
	fact("free /dev/shm", func(m Machine) string { return size(m.SharedMemory) })
	fact("locked memory", func(m Machine) string { return size(m.LockedMemory) })
	fact("open files", func(m Machine) string { return fmt.Sprint(m.OpenFiles) })
	fact("ptrace", func(m Machine) string { return string(m.Ptrace) })
	fact("muster", func(m Machine) string { return m.Muster })
	fact("Python", func(m Machine) string { return m.Python })
	fact("torch", func(m Machine) string { return m.Torch })
	fact("GPU driver", func(m Machine) string { return m.Driver })
	return lines
}

func (r Report) network() string {
	describe := func(l Link) string {
		return fmt.Sprintf("latency %.0f µs, bandwidth %s", l.Latency*1e6, rate(l.Bandwidth))
	}
	if len(r.Links) == 1 {
		return describe(r.Links[0])
	}
	slowest := slices.MinFunc(r.Links, func(a, b Link) int { return cmp.Compare(a.Bandwidth, b.Bandwidth) })
	return fmt.Sprintf("%s (median of %d links; the slowest, %s to %s, has %s)",
		describe(medianLink(r.Links)), len(r.Links), slowest.From, slowest.To, rate(slowest.Bandwidth))
}

func describeGPUs(m Machine) string {
	if len(m.GPUs) == 0 {
		return ""
	}
	var nodes []string
	for _, gpu := range m.GPUs {
		node := "?"
		if gpu.NUMANode >= 0 {
			node = fmt.Sprint(gpu.NUMANode)
		}
		nodes = append(nodes, node)
	}
	return fmt.Sprintf("%d (NUMA nodes %s)", len(m.GPUs), strings.Join(nodes, " "))
}

func abridged(list []string) []string {
	if len(list) <= mostShown+1 {
		return list
	}
	return append(list[:mostShown:mostShown], fmt.Sprintf("and %d more", len(list)-mostShown))
}

func names(hosts []string) string { return strings.Join(abridged(hosts), ", ") }

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func size(bytes int64) string {
	switch {
	case bytes == unlimited:
		return "unlimited"
	case bytes < mib:
		return fmt.Sprintf("%d KiB", bytes>>10)
	case bytes < gib:
		return fmt.Sprintf("%d MiB", bytes/mib)
	}
	return fmt.Sprintf("%.1f GiB", float64(bytes)/gib)
}

func rate(bytesPerSecond float64) string {
	if bytesPerSecond < 1e9 {
		return fmt.Sprintf("%.0f MB/s", bytesPerSecond/1e6)
	}
	return fmt.Sprintf("%.1f GB/s", bytesPerSecond/1e9)
}
