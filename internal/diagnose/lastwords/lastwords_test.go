package lastwords

import (
	"strings"
	"testing"
	"unicode"
)

var tails = map[string]string{
	"raised": PythonTraceback + "\n  File \"train.py\", line 88, in step\n    check(loss)\nValueError: loss is NaN\n",
	"victim": PythonTraceback + "\n  File \"train.py\", line 90, in step\nRuntimeError: Connection closed by peer\n",
}

var lastWords = []struct{ tail, want string }{
	{"1\n2\n\n3\n4\n5\n6\n", "2|3|4|5|6"},
	{"10%\r20%\r30%\nfull\r\n", "30%|full"},
	{"\x1b[1;31mred\x1b[0m\a\n", "red\uFFFD"},
	{"[rank2]: " + PythonTraceback + "\n[rank2]:   File a\n[rank2]:   File b\n[rank2]: KeyError: 1\nframe #0: c10\n", "  File b|KeyError: 1"},
	{tails["victim"] + "Then:\n" + tails["raised"], `  File "train.py", line 88, in step|ValueError: loss is NaN`},
	{tails["raised"] + "terminate called without an active exception\n", `  File "train.py", line 88, in step|ValueError: loss is NaN`},
	{tails["raised"] + strings.Repeat("step\n", 30), "step|step|step|step|step"},
	{"noise\npanic: oh no\n\ngoroutine 1 [running]:\nmain.main()\n", "panic: oh no|goroutine 1 [running]:|main.main()"},
}

func TestLastWords(t *testing.T) {
	for _, c := range lastWords {
		if got := strings.Join(Of(c.tail), "|"); got != c.want {
			t.Errorf("of %q: got %q, want %q", c.tail, got, c.want)
		}
	}
	if !lostPeer(tails["victim"]) || lostPeer(tails["victim"]+tails["raised"]) || !lostPeer("lost rank 2, which has left") {
		t.Error("only the last error says whether a peer was lost")
	}
}

func TestABrokenLinkIsALostPeerOnlyInACommunicationLibrary(t *testing.T) {
	for tail, want := range map[string]bool{
		"ConnectionResetError: [Errno 104] Connection reset by peer":                          false,
		"preprocess failed: no such file":                                                     false,
		"RuntimeError: [gloo/transport/tcp/pair.cc:534] Read error: Connection reset by peer": true,
	} {
		if lostPeer(tail) != want {
			t.Errorf("%q: got %v", tail, !want)
		}
	}
}

func FuzzLastWords(f *testing.F) {
	for _, c := range lastWords {
		f.Add(c.tail)
	}
	f.Fuzz(func(t *testing.T, tail string) {
		if words := Of(tail); len(words) > mostLastWords || strings.ContainsFunc(strings.Join(words, ""), unicode.IsControl) {
			t.Errorf("got %q", words)
		}
	})
}

func lostPeer(tail string) bool { return Classify(tail) == Victim }
