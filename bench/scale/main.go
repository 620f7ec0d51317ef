// Command scale times a job of many agents. The leader is the real binary, with real ranks of its own. The other
// agents are simulated in this process, each with its own TLS connection over loopback. Every rank sets a key,
// reads that of a rank on another agent, passes a barrier and ends.
//
//	go run ./bench/scale [-muster bin/muster] [-rounds 3] [-node-timeout 30s] [AGENTS...]
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

const perNode = 8

var nodeTimeout = flag.Duration("node-timeout", 30*time.Second, "the job's, which sets how often heartbeats are sent")

// result is what one job took.
type result struct {
	joining, total     time.Duration
	leaderCPU, loadCPU time.Duration
	leaderMemory       int64 // at its peak, in KiB
}

func main() {
	log.SetFlags(0)
	if _, inside := client.Inside(); inside {
		if err := realRank(context.Background()); err != nil {
			log.Fatal(err)
		}
		return
	}
	muster := flag.String("muster", "bin/muster", "the binary to time")
	rounds := flag.Int("rounds", 3, "jobs of each size, of which the median counts")
	flag.Parse()
	sizes := []int{125, 1250, 12500}
	if flag.NArg() > 0 {
		sizes = nil
	}
	for _, arg := range flag.Args() {
		n, err := strconv.Atoi(arg)
		sizes = append(sizes, n)
		if err != nil || n < 2 {
			log.Fatalf("%q is not a number of agents from 2 up", arg)
		}
	}

	results := make([][]result, len(sizes))
	for range *rounds {
		for i, nodes := range sizes {
			r, err := measure(*muster, nodes)
			if err != nil {
				log.Fatalf("%d agents: %v", nodes, err)
			}
			results[i] = append(results[i], r)
		}
	}
	fmt.Print("\n| Agents | Ranks | All have joined | The whole job | The leader's CPU time | Its memory | The load's CPU time |\n")
	fmt.Print("| --- | --: | --: | --: | --: | --: | --: |\n")
	for i, nodes := range sizes {
		r := median(results[i])
		fmt.Printf("| %d | %d | %.2f s | %.2f s | %.2f s | %d MiB | %.2f s |\n", nodes, nodes*perNode,
			r.joining.Seconds(), r.total.Seconds(), r.leaderCPU.Seconds(), r.leaderMemory>>10, r.loadCPU.Seconds())
	}
}

func median(results []result) result {
	slices.SortFunc(results, func(a, b result) int { return cmp.Compare(a.total, b.total) })
	return results[len(results)/2]
}

func measure(muster string, nodes int) (r result, err error) {
	address, err := freeAddress()
	if err != nil {
		return r, err
	}
	self, err := os.Executable()
	if err != nil {
		return r, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	secret := state.NewSecret()
	dialer, err := wire.NewDialer(secret, wire.AsAgent)
	if err != nil {
		return r, err
	}
	leader := exec.CommandContext(ctx, muster, "run", "--nodes", strconv.Itoa(nodes), "--node-rank", "0",
		"--leader", address, "--node-timeout", nodeTimeout.String(), "--per-node", strconv.Itoa(perNode), self)
	leader.Env, leader.Stderr = append(os.Environ(), proto.EnvSecret+"="+string(secret)), os.Stderr

	began, cpuBefore := time.Now(), ownCPU()
	if err := leader.Start(); err != nil {
		return r, err
	}
	group.Go(leader.Wait)
	awaitListener(ctx, address)
	agents := make([]agent, nodes)
	for i := 1; i < nodes; i++ {
		agents[i] = agent{index: i, nodes: nodes}
		if i == 1 { // the leader lives until its agents have hung up
			agents[i].beforeHangUp = func() { r.leaderMemory = peakMemory(leader.Process.Pid) }
		}
		group.Go(func() error { return agents[i].run(ctx, address, dialer) })
	}
	if err := group.Wait(); err != nil {
		return r, err
	}
	r.joining, r.total = agents[1].launched.Sub(began), time.Since(began)
	r.leaderCPU = leader.ProcessState.UserTime() + leader.ProcessState.SystemTime()
	r.loadCPU = ownCPU() - cpuBefore
	return r, nil
}

func ownCPU() time.Duration {
	var used syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &used) // it fails only for bad arguments
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}

func freeAddress() (string, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	defer l.Close()
	return l.Addr().String(), nil
}

func awaitListener(ctx context.Context, address string) {
	for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
		if conn, err := net.Dial("tcp", address); err == nil {
			conn.Close()
			return
		}
	}
}

// peakMemory asks a live process. What wait reports begins at the size of the parent, which here is the larger.
func peakMemory(pid int) (kib int64) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	fmt.Sscan(rest, &kib)
	return kib
}
