// Command recovers_go sums numbers in a recoverable function, in which rank 0 is killed and then rank 2 fails.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"syscall"

	"github.com/muster/muster"
)

func main() {
	born := os.Getenv("MUSTER_ATTEMPT")
	state := make([]int64, 2) // the step, and the sum
	err := muster.Recoverable(context.Background(), func(ctx context.Context, world *muster.Group) error {
		steps := make([]int64, world.Size())
		if err := muster.AllGather(ctx, world, steps, state[:1]); err != nil {
			return err
		}
		if err := muster.Broadcast(ctx, world, state, slices.Index(steps, slices.Max(steps))); err != nil {
			return err
		}
		for ; state[0] < 6; state[0]++ {
			switch fmt.Sprint(world.Rank(), ".", os.Getenv("MUSTER_ATTEMPT"), ".", state[0]) {
			case "0.0.2":
				syscall.Kill(os.Getpid(), syscall.SIGKILL)
			case "2.1.4":
				return errors.New("loss is NaN")
			}
			term := []int64{int64(world.Rank() + 1)}
			if err := muster.AllReduce(ctx, world, term, muster.Sum); err != nil {
				return err
			}
			state[1] = 10*state[1] + term[0]
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(os.Getenv("RANK"), "born", born, "has", state[1])
}
