package status

import (
	"strings"
	"testing"
	"unicode"
)

// FuzzStacks checks that a dump of any kind comes out short, and with nothing that a terminal would obey.
func FuzzStacks(f *testing.F) {
	f.Add("Thread 0x1 (most recent call first):\n  File \"/a/muster/worker.py\", line 3 in serve\n  File \"a.py\", line 1 in \x1b[2J\n")
	f.Add(`[{"thread_name":"MainThread","frames":[{"name":"<module>","filename":"a.py","line":1}]},{"frames":[]}]`)
	f.Add("goroutine 1 [select]:\nruntime.gopark(0x0)\n\t/go/proc.go:1 +0x1\nmain.main()\n\t/a.go:2 +0x2\n\ngoroutine 2 [idle]:\n")
	f.Fuzz(func(t *testing.T, dump string) {
		spied, _ := FromPySpy([]byte(dump))
		for _, stack := range []string{FromFaulthandler(dump), FromGo(dump), spied} {
			controls := strings.ContainsFunc(stack, func(r rune) bool { return r != '\n' && unicode.IsControl(r) })
			if controls || strings.Count(stack, "\n") > mostThreads*(mostFrames+1) {
				t.Errorf("%q gave %q", dump, stack)
			}
		}
	})
}
