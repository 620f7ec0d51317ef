package testkit

import (
	"flag"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

var update = flag.Bool("update", false, "rewrite the scenarios with what the state machine does")

// Line is one event of a scenario: a verb, and words such as "2", "stopped" or "code=7".
type Line struct {
	Verb, Arg string // Arg is the first word after the verb
	options   map[string]string
}

// Has reports whether the word, or a value for the key, is there.
func (l Line) Has(key string) bool { _, given := l.options[key]; return given }

// Text returns a key's value, or Arg for the key "". Int and Span read that as a number and a duration, or else give 0.
func (l Line) Text(key string) string        { return l.options[key] }
func (l Line) Int(key string) int            { n, _ := strconv.Atoi(l.Text(key)); return n }
func (l Line) Span(key string) time.Duration { d, _ := time.ParseDuration(l.Text(key)); return d }

// Play plays the scenarios in testdata. A line there is an event or a comment, and the indented lines after it are
// the actions that play must return for it. The flag -update rewrites those.
func Play(t *testing.T, play func(*testing.T, Line) (actions []string)) {
	paths, _ := filepath.Glob("testdata/*.txt")
	if len(paths) == 0 {
		t.Fatal("no scenarios")
	}
	for _, path := range paths {
		want, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		var got strings.Builder
		for text := range strings.Lines(string(want)) {
			if strings.HasPrefix(text, "  ") {
				continue
			}
			got.WriteString(text)
			if words := strings.Fields(text); len(words) > 0 && words[0] != "#" {
				for _, action := range play(t, parse(words)) {
					got.WriteString("  " + action + "\n")
				}
			}
		}
		if *update {
			os.WriteFile(path, []byte(got.String()), 0o666)
		} else if got.String() != string(want) {
			t.Errorf("%s differs; run with -update and read the diff. It now goes:\n%s", path, &got)
		}
	}
}

func parse(words []string) Line {
	line := Line{Verb: words[0], Arg: append(words, "")[1]}
	line.options = map[string]string{"": line.Arg}
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		line.options[key] = value
	}
	return line
}

// Check runs a property test. Its seed is fresh, and a failure shows it; in CI it is fixed, so that a change fails
// only for what it changed.
func Check(t *testing.T, cases int, property func(*rapid.T)) {
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	if os.Getenv("CI") != "" && !given["rapid.seed"] {
		flag.Set("rapid.seed", "1")
	}
	if !given["rapid.checks"] {
		flag.Set("rapid.checks", strconv.Itoa(cases))
	}
	flag.Set("rapid.nofailfile", "true")
	rapid.Check(t, property)
}
