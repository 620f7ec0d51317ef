package proc

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// FuzzStat gives a process any name, which is the one part of its line that the process chooses. Misread, that could
// make it seem another's child, to be killed with it.
func FuzzStat(f *testing.F) {
	for _, name := range []string{"sh", "a) Z 1 1 1 (b", "\n)", ""} {
		f.Add(name)
	}
	path := filepath.Join(f.TempDir(), "stat")
	f.Fuzz(func(t *testing.T, name string) {
		os.WriteFile(path, []byte("7 ("+name+") S 4 5 6"+strings.Repeat(" 0", 46)+"\n"), 0o600)
		if got, ok := readStat(7, path); got != (procStat{PID: 7, State: 'S', Parent: 4, Group: 5}) {
			t.Errorf("with the name %q: %+v, %t", name, got, ok)
		}
		os.WriteFile(path, []byte(name), 0o600)
		if got, ok := readStat(7, path); ok && len(name) < 63 {
			t.Errorf("%q alone gave %+v", name, got)
		}
	})
}
