package manifest

import (
	"strings"
	"testing"
	"time"
)

func example() Options {
	return Options{Name: "train", Image: "i", Nodes: 11, Args: []string{"run", "$(HOME) \"a\"\n"}, Grace: 1500 * time.Millisecond}
}

func TestWrite(t *testing.T) {
	var first, second strings.Builder
	if Write(&first, example()) != nil || Write(&second, example()) != nil || first.String() == second.String() {
		t.Fatal("want two manifests, each with its own secret")
	}
	for _, want := range []string{`- "$$(HOME) \"a\"\n"`, `"--leader=train-0.train:29650"`, "completions: 11\n", "GracePeriodSeconds: 7\n"} {
		if !strings.Contains(first.String(), want) {
			t.Errorf("no %s in\n%s", want, &first)
		}
	}
}

func TestBadOptions(t *testing.T) {
	for want, change := range map[string]func(*Options){
		"does not suit":     func(o *Options) { o.Name = "a_b" },
		"start with a":      func(o *Options) { o.Name = "7b" },
		"60 characters fit": func(o *Options) { o.Name = strings.Repeat("a", 61) },
		"nodes, not 0":      func(o *Options) { o.Nodes = 0 },
		"not text":          func(o *Options) { o.Args[1] = "\xff" },
	} {
		var out strings.Builder
		o := example()
		change(&o)
		if err := Write(&out, o); err == nil || !strings.Contains(err.Error(), want) || out.Len() > 0 {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}
