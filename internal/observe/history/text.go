package history

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
)

// Outcome says in a word or two how the job ended.
func (r Record) Outcome() string {
	if r.ExitCode == nil {
		return string(r.State)
	}
	return outcome(*r.ExitCode)
}

func outcome(exitCode int) string {
	if exitCode == 0 {
		return "succeeded"
	}
	return fmt.Sprintf("failed (%d)", exitCode)
}

// Ran is how long the job is known to have run.
func (r Record) Ran() time.Duration { return time.Duration(r.Seconds * float64(time.Second)) }

// Text describes the job for people: its command, its attempts, its verdict and its stacks.
func (r Record) Text() string {
	title, ran := "job "+r.Job, job.Span(r.Ran())
	if r.Name != "" {
		title += " (" + r.Name + ")"
	}
	if r.State != Ended {
		ran = "at least " + ran
	}
	lines := []string{
		fmt.Sprintf("%s: %s, %s on %s, %s after %s", title, r.Mode, count(r.Size, "rank"), count(r.Nodes, "node"), r.Outcome(), ran),
		fmt.Sprintf("started: %s on %s", r.Started.Local().Format(time.DateTime), r.Leader),
	}
	if len(r.Command) > 0 {
		lines = append(lines, "command: "+quote(r.Command))
	}
	if r.Logs != "" {
		lines = append(lines, "logs:    "+r.Logs)
	}
	section := func(heading string, body ...string) {
		lines = append(lines, "", heading)
		for _, line := range body {
			lines = append(lines, "  "+line)
		}
	}
	for i, a := range r.Attempts {
		heading := job.About(a.Role, fmt.Sprintf("attempt %d: %s", a.Attempt, outcome(a.ExitCode)))
		if (i == len(r.Attempts)-1 || a.Role != "") && len(a.Message) > 0 && slices.Equal(a.Message, r.Message) {
			section(heading + ", with the job's verdict")
		} else {
			section(heading, slices.Concat(a.Message, a.Stacks)...)
		}
	}
	if len(r.Message) > 0 {
		section("verdict:", r.Message...)
	}
	if len(r.Stacks) > 0 {
		section("stacks:", r.Stacks...)
	}
	return join(lines)
}

// StacksText is the stacks of the latest hang, under its diagnosis. It is empty if the job never hung.
func (r Record) StacksText() string {
	message, stacks := r.Message, r.Stacks
	for _, a := range slices.Backward(r.Attempts) {
		if len(stacks) == 0 {
			message, stacks = a.Message, a.Stacks
		}
	}
	if len(stacks) == 0 {
		return ""
	}
	return join(slices.Concat(message, []string{""}, stacks))
}

func join(lines []string) string {
	var text strings.Builder
	for _, line := range lines {
		text.WriteString(printable.Line(line) + "\n")
	}
	return text.String()
}

// quote writes a command as a shell would take it, on one line.
func quote(args []string) string {
	plain := regexp.MustCompile(`^[\pL\pN_@%+=:,./…-]+$`)
	words := slices.Clone(args)
	for i, word := range words {
		if strings.ContainsFunc(word, unicode.IsControl) {
			quoted := strconv.Quote(word)
			words[i] = "$'" + strings.ReplaceAll(quoted[1:len(quoted)-1], "'", `\'`) + "'"
		} else if !plain.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
