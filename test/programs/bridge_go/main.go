// Command bridge_go adds 1 to a sum on a bridge to the role "python", and reads that role's store.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/muster/muster"
)

func main() {
	if err := muster.Recoverable(context.Background(), run); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, world *muster.Group) error {
	bridge, err := muster.Bridge(ctx, world, "x", muster.Members{Role: "python"}, muster.Members{Role: "go"})
	if err != nil {
		return err
	}
	sum := []int64{1}
	if err := muster.AllReduce(ctx, bridge, sum, muster.Sum); err != nil {
		return err
	}
	value, err := bridge.Store().Of("python").Get(ctx, "key")
	fmt.Println(muster.Role(), bridge.Rank(), sum, string(value))
	return err
}
