package environ

import (
	"slices"
	"testing"
)

func TestOnlyWholeNamesMatch(t *testing.T) {
	env := []string{"A=1", "AB=2", "B=A=3", "C", "", "A="}
	before := slices.Clone(env)
	for _, c := range []struct{ got, want []string }{
		{With(env, "A=4", "C=5"), []string{"AB=2", "B=A=3", "", "A=4", "C=5"}},
		{Without(env, "AB", "C", "D"), []string{"A=1", "B=A=3", "", "A="}},
		{WithDefaults(env[:2], "A=4", "B=5"), []string{"A=1", "AB=2", "B=5"}},
		{env, before},
	} {
		if !slices.Equal(c.got, c.want) {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}
