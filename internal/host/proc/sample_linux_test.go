package proc

import (
	"strings"
	"testing"
)

// FuzzMaps gives a mapped file any path, which is the one part of its line that the process chooses.
func FuzzMaps(f *testing.F) {
	for _, path := range []string{"/lib/libmpi.so.12", "/a b/c (deleted)", "[vdso]", "r-xp 0 0 0", ""} {
		f.Add(path)
	}
	f.Fuzz(func(t *testing.T, path string) {
		parseCode(path)
		path = strings.ReplaceAll(path, "\n", `\012`) // as the kernel does
		code := parseCode("1000-2000 r--p 0 fe:01 7 " + path + "\n2000-3f00 r-xp 1000 fe:01 7   " + path + "\n")
		if len(code) != 1 || code[0].start != 0x2000 || code[0].end != 0x3f00 {
			t.Errorf("with the path %q: %+v", path, code)
		}
	})
}
