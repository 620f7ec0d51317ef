package status

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
)

// unfolded is the most ranks that get a row each.
const unfolded = 16

// WriteTable prints the diagnosis and the ranks. In a larger job, unless all is set, alike ranks share a row, which
// shows the range of their figures.
func (s Status) WriteTable(w io.Writer, all bool) error {
	title := "job " + s.Job
	if s.Name != "" {
		title += " (" + printable.Line(s.Name) + ")"
	}
	title = fmt.Sprintf("%s: %s, %s on %s", title, s.Mode, count(s.Size, "rank"), count(s.Nodes, "node"))
	if s.Roles == nil {
		fmt.Fprintf(w, "%s, attempt %d, up %s\n%s\n", title, s.Attempt, s.Age, printable.Line(s.Diagnosis))
	} else {
		fmt.Fprintf(w, "%s, up %s\n", title, s.Age)
	}
	for _, role := range s.Roles {
		fmt.Fprintf(w, "role %s, attempt %d: %s\n", role.Name, role.Attempt, printable.Line(role.Diagnosis))
	}
	if len(s.Ranks) == 0 {
		return nil
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	task := ""
	if s.Pool != nil {
		task = "TASK\t"
	}
	awaited := ""
	if slices.ContainsFunc(s.Ranks, func(r Rank) bool { return r.Awaited > 0 }) {
		awaited = "AWAITED\t"
	}
	fmt.Fprintf(table, "\nRANKS\tHOST\tPID\tSTATE\tCPU\tMEMORY\tSILENT\t%s%sWAITING\n", awaited, task)
	for _, alike := range groupBy(s.Ranks, func(r Rank) string {
		if all || len(s.Ranks) <= unfolded {
			return job.Label(r.Role, strconv.Itoa(r.Rank))
		}
		return r.Role + "\t" + state(r) + "\t" + r.Task + "\t" + waiting(r, false) + strconv.FormatBool(r.Straggler)
	}) {
		first := alike[0]
		cells := []string{job.Label(first.Role, ranksOf(alike).String()), hosts(alike), "-", state(first), "-", "-", "-"}
		if len(alike) == 1 && first.PID != 0 {
			cells[2] = strconv.Itoa(first.PID)
		}
		if first.State != Exited && first.State != Unreachable {
			cells[4] = span(alike, func(r Rank) float64 { return r.CPU }, func(v float64) string { return fmt.Sprintf("%.0f%%", 100*v) })
			cells[5] = span(alike, func(r Rank) int64 { return r.Memory }, size)
			cells[6] = span(alike, func(r Rank) Seconds { return r.Silent }, Seconds.String)
		}
		if awaited != "" {
			cells = append(cells, span(alike, func(r Rank) Seconds { return r.Awaited }, func(v Seconds) string { return fmt.Sprintf("%.1fs", float64(v)) }))
		}
		if s.Pool != nil {
			cells = append(cells, cmp.Or(fmt.Sprintf("%.30s", printable.Line(first.Task)), "-"))
		}
		fmt.Fprintln(table, strings.Join(append(cells, waiting(first, true)), "\t"))
	}
	for _, alike := range groupBy(s.Ranks, func(r Rank) string { return r.Role + "\t" + r.Unseen }) {
		if why := alike[0].Unseen; why != "" {
			fmt.Fprintf(table, "\ncannot see the collectives of %s: %s\n", ranksOf(alike).NamedIn(alike[0].Role), printable.Line(why))
		}
	}
	return table.Flush()
}

// groupBy keeps the order in which the keys first appear.
func groupBy(ranks []Rank, key func(Rank) string) (groups [][]Rank) {
	index := map[string]int{}
	for _, r := range ranks {
		k := key(r)
		if _, known := index[k]; !known {
			index[k], groups = len(groups), append(groups, nil)
		}
		groups[index[k]] = append(groups[index[k]], r)
	}
	return groups
}

func ranksOf(ranks []Rank) (set job.RankSet) {
	for _, r := range ranks {
		set = append(set, r.Rank)
	}
	return set
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func hosts(ranks []Rank) string {
	if n := len(groupBy(ranks, func(r Rank) string { return r.Host })); n > 1 {
		return count(n, "host")
	}
	return printable.Line(ranks[0].Host)
}

func state(r Rank) string {
	if r.ExitCode != nil {
		return fmt.Sprintf("%s (%d)", r.State, *r.ExitCode)
	}
	return string(r.State)
}

func waiting(r Rank, timed bool) string {
	w := r.Wait
	switch {
	case r.Breakpoint != "":
		return "at a breakpoint (" + printable.Line(r.Breakpoint) + ")"
	case w == nil && r.SpinningIn != "":
		return "spinning in " + printable.Line(r.SpinningIn)
	case w == nil:
		return "-"
	case !timed: // ranks that each wait for a key of their own, or for a neighbour, are still alike
		return string(w.Kind)
	}
	text := fmt.Sprintf("%s %.80s", w.Seconds, w)
	if w.For != "" {
		text += " for " + w.For
	}
	return text
}

func span[T cmp.Ordered](ranks []Rank, value func(Rank) T, format func(T) string) string {
	by := func(a, b Rank) int { return cmp.Compare(value(a), value(b)) }
	least, most := format(value(slices.MinFunc(ranks, by))), format(value(slices.MaxFunc(ranks, by)))
	if least == most {
		return least
	}
	return least + ".." + most
}

func size(bytes int64) string {
	if bytes >= 1<<30 {
		return fmt.Sprintf("%.1fG", float64(bytes)/(1<<30))
	}
	return fmt.Sprintf("%.0fM", float64(bytes)/(1<<20))
}
