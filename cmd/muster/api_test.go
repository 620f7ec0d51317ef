package main

import (
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/doctor"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/history"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/testkit"
)

func TestTheCommandsAreAsListed(t *testing.T) {
	root := rootCommand()
	root.InitDefaultCompletionCmd()
	lines := append(commandLines(root), "muster --"+root.Flags().Lookup("version").Name)
	// The first release listed these without a value, since it refused any.
	for _, found := range regexp.MustCompile(`(muster torchrun --(?:numa-binding|log-line-prefix-template)) `).FindAllStringSubmatch(strings.Join(lines, "\n"), -1) {
		lines = append(lines, found[1])
	}
	testkit.CheckList(t, "../../api/commands.txt", lines)
}

// commandLines leaves out hidden commands, which are muster's own. Hidden flags stay: they are other launchers'.
func commandLines(parent *cobra.Command) (lines []string) {
	for _, command := range parent.Commands() {
		if command.Hidden {
			continue
		}
		lines = append(lines, parent.CommandPath()+" "+command.Use)
		command.Flags().VisitAll(func(flag *pflag.Flag) {
			line := command.CommandPath() + " --" + flag.Name
			if flag.Shorthand != "" {
				line += ", -" + flag.Shorthand
			}
			if kind, _ := pflag.UnquoteUsage(flag); kind != "" {
				line += " " + kind
			}
			if flag.DefValue != "" && flag.DefValue != "false" {
				line += " (default " + flag.DefValue + ")"
			}
			lines = append(lines, line)
		})
		lines = append(lines, commandLines(command)...)
	}
	return lines
}

func TestTheJSONFieldsAreAsListed(t *testing.T) {
	lines := fieldLines("report ", reflect.TypeFor[job.Report]())
	lines = append(lines, fieldLines("status ", reflect.TypeFor[status.Status]())...)
	lines = append(lines, fieldLines("ps ", reflect.TypeFor[[]listedJob]())...)
	lines = append(lines, fieldLines("ended ", reflect.TypeFor[history.Record]())...)
	lines = append(lines, fieldLines("doctor ", reflect.TypeFor[doctor.Report]())...)
	testkit.CheckList(t, "../../api/json.txt", lines)
}

// fieldLines gives each value's path, as jq writes it, and its type.
func fieldLines(path string, t reflect.Type) (lines []string) {
	nullable := ""
	if t.Kind() == reflect.Pointer {
		t, nullable = t.Elem(), " or null"
	}
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[time.Time]():
		return []string{path + " string"}
	case t.Kind() == reflect.Slice:
		return fieldLines(path+"[]", t.Elem())
	case zero.CanInt() || zero.CanUint():
		return []string{path + " integer" + nullable}
	case zero.CanFloat():
		return []string{path + " number" + nullable}
	case t.Kind() != reflect.Struct:
		return []string{path + " " + t.Kind().String() + nullable}
	case nullable != "":
		lines = []string{path + " object" + nullable}
	}
	for _, field := range reflect.VisibleFields(t) {
		// A field that may be left out, as a rank's stack is, is for muster's own commands. Those of roles are omitzero.
		if name := field.Tag.Get("json"); field.IsExported() && !field.Anonymous && name != "-" && !strings.HasSuffix(name, ",omitempty") {
			lines = append(lines, fieldLines(path+"."+strings.TrimSuffix(name, ",omitzero"), field.Type)...)
		}
	}
	return lines
}

func TestTheMetricsAreAsListed(t *testing.T) {
	var page strings.Builder
	for _, s := range []status.Status{
		{Pool: &status.Pool{}, Ranks: []status.Rank{{}}},
		{Roles: []status.Role{{}}, Ranks: []status.Rank{{Role: "a"}}},
	} {
		if err := s.WriteMetrics(&page); err != nil {
			t.Fatal(err)
		}
	}
	var lines []string
	labelValue := regexp.MustCompile(`="[^"]*"`)
	for _, family := range regexp.MustCompile(`# TYPE \S+ (\S+)\n(\S+)`).FindAllStringSubmatch(page.String(), -1) {
		if line := fmt.Sprint(labelValue.ReplaceAllString(family[2], ""), " ", family[1]); !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	testkit.CheckList(t, "../../api/metrics.txt", lines)
}
