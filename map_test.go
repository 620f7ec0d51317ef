package muster_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/muster/muster"
)

var withRank = muster.Register("with rank", func(_ context.Context, g *muster.Group, n int) ([2]int, error) {
	if n < 0 {
		return [2]int{}, errors.New("negative")
	}
	return [2]int{n, g.Rank()}, nil
})

func TestMapIsLazyAndOrderedAndAvoidsABusyRank(t *testing.T) {
	ctx, pool := startPool(t, 3)
	misbehave.Submit(ctx, pool.On(1), "wait")
	read, next := 0, 0
	endless := func(yield func(int) bool) {
		for yield(read) {
			read++
		}
	}
	for result, err := range withRank.Map(ctx, pool, endless) {
		if err != nil || result[0] != next || result[1] == 1 || read > next+64*3 {
			t.Fatalf("result %d is %v, %v, with %d read", next, result, err, read)
		}
		next++
		if next == 500 {
			break
		}
	}
}

func TestMapEndsWithItsFirstError(t *testing.T) {
	ctx, pool := startPool(t, 2)
	var errs []error
	for _, err := range withRank.Map(ctx, pool, slices.Values([]int{1, 2, -1, 4})) {
		errs = append(errs, err)
	}
	if _, failed := errors.AsType[*muster.TaskError](errs[len(errs)-1]); !failed || len(errs) != 3 {
		t.Fatal(errs)
	}
}
