// Package testkit is what the tests of several packages share: lists of public names, and scenarios as text.
package testkit

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// CheckList fails if the file has other lines than these. With UPDATE_API set, as by `make api`, it writes them instead.
func CheckList(t *testing.T, path string, lines []string) {
	t.Helper()
	if os.Getenv("UPDATE_API") != "" {
		if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	listed := strings.Split(strings.TrimSuffix(string(text), "\n"), "\n")
	for _, line := range listed {
		if !slices.Contains(lines, line) {
			t.Errorf("gone or changed, which breaks its users: %s", line)
		}
	}
	for _, line := range lines {
		if !slices.Contains(listed, line) {
			t.Errorf("new; if it is to be kept for good, run `make api`: %s", line)
		}
	}
}
