package timing

import (
	"testing"

	"github.com/muster/muster/internal/collective"
)

func TestMeasureChecksWhatItTimes(t *testing.T) {
	e, err := collective.Open(t.Context(), collective.Config{Size: 1})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	alone, _ := e.Group("world", []int{0})
	for _, operation := range Operations() {
		if took, err := Measure(t.Context(), alone, operation, 1001); err != nil || took <= 0 {
			t.Errorf("%s: %v, %v", operation, took, err)
		}
	}
	if _, err := Measure(t.Context(), alone, "sort", 4); err == nil {
		t.Error("an unknown operation was timed")
	}
	w, _ := newWork(t.Context(), alone, "allgather", 400)
	w.call = func() error { return nil }
	if w.check(0) == nil {
		t.Error("a call that does nothing passed the check")
	}
}
