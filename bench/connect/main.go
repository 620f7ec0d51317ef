// Command connect measures what a world's first collective costs as the ranks of one machine grow in number. It runs
// itself as the ranks of bin/muster, and adds up what the call added to each.
package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"github.com/muster/muster"
)

var (
	binary = flag.String("muster", "bin/muster", "the launcher")
	size   = flag.Int("bytes", 1024, "the size of the allreduce")
)

// usage is of one rank, or the sum of all.
type usage struct {
	cpu              time.Duration
	descriptors, kiB int
}

func main() {
	flag.Parse()
	if flag.Arg(0) == "rank" {
		runRank(context.Background())
		return
	}
	self, err := os.Executable()
	check(err)
	fmt.Print("\n| The first collective | CPU time | Descriptors | Memory (PSS) | The whole job's CPU time |\n| --- | --: | --: | --: | --: |\n")
	for _, ranks := range []int{16, 32, 64, 128, 256} {
		job := exec.Command(*binary, "run", "-n", strconv.Itoa(ranks), self, "-bytes", strconv.Itoa(*size), "rank")
		job.Stderr = os.Stderr
		output, err := job.Output()
		check(err)
		var sum, one usage
		for line := range bytes.Lines(output) {
			_, err := fmt.Sscan(string(line), &one.cpu, &one.descriptors, &one.kiB)
			check(err)
			sum = usage{sum.cpu + one.cpu, sum.descriptors + one.descriptors, sum.kiB + one.kiB}
		}
		whole := job.ProcessState.UserTime() + job.ProcessState.SystemTime()
		fmt.Printf("| %d ranks | %.2f s | %d | %d MiB | %.2f s |\n", ranks, sum.cpu.Seconds(), sum.descriptors, sum.kiB>>10, whole.Seconds())
	}
}

func runRank(ctx context.Context) {
	world, err := muster.Init(ctx)
	check(err)
	defer world.Close()
	data := make([]int32, *size/4)
	for i := range data {
		data[i] = 1
	}
	meet(ctx, world, "started")
	before := sizes()
	meet(ctx, world, "ready")
	began := cpuTime()
	check(muster.AllReduce(ctx, world, data, muster.Sum))
	cpu := cpuTime() - began
	meet(ctx, world, "reduced")
	after := sizes()
	meet(ctx, world, "measured")
	if len(data) > 0 && int(data[len(data)-1]) != world.Size() {
		log.Fatal("the sum is wrong")
	}
	fmt.Println(int64(cpu), after.descriptors-before.descriptors, after.kiB-before.kiB)
}

// meet is a barrier that opens no link.
func meet(ctx context.Context, world *muster.Group, name string) {
	arrived, err := world.Store().Add(ctx, name, 1)
	check(err)
	if int(arrived) == world.Size() {
		check(world.Store().Set(ctx, name+"/all", []byte("1")))
	}
	check(world.Store().Wait(ctx, name+"/all"))
}

func cpuTime() time.Duration {
	var used syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &used))
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}

func sizes() (u usage) {
	descriptors, err := os.ReadDir("/proc/self/fd")
	check(err)
	memory, err := os.ReadFile("/proc/self/smaps_rollup")
	check(err)
	_, pss, _ := bytes.Cut(memory, []byte("Pss:"))
	_, err = fmt.Sscan(string(pss), &u.kiB)
	check(err)
	u.descriptors = len(descriptors)
	return u
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
