package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/muster/muster/internal/collective/world"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// ExitProblem is rank 0's status when it has reported a problem. No other failure of a rank has it.
const ExitProblem = 1

// factsTime is how long rank 0 waits for the machines. It is longer than all of one machine's own timeouts together.
const factsTime = 2 * time.Minute

// Software is what a job would run on this machine.
type Software struct {
	Muster string // the version
	Python string // the interpreter's name or path
}

// rank is this process, as a member of the doctor's job.
type rank struct {
	*world.World
	store             client.Store
	machine, machines int // this one's number, and how many there are
}

// Rank is the program of the doctor's job. Rank 0 writes the report to out, and says whether it has no problem.
func Rank(ctx context.Context, request Request, software Software, out io.Writer) (ok bool, err error) {
	w, err := world.Find(ctx)
	if err != nil {
		return false, err
	}
	defer w.Close()
	r := rank{World: w, store: client.Store{Session: w.Session, Space: proto.UserSpace}}
	r.machine, _ = strconv.Atoi(os.Getenv("GROUP_RANK"))
	r.machines, _ = strconv.Atoi(os.Getenv("GROUP_WORLD_SIZE"))
	if os.Getenv("LOCAL_RANK") == "0" {
		if err := r.publishFacts(ctx, request, software); err != nil {
			return false, err
		}
	}
	if r.Rank != 0 {
		return true, r.store.Wait(ctx, "collected") // a rank that left would fail the others' waits
	}
	all, err := r.collectFacts(ctx)
	if err != nil {
		return false, err
	}
	report := judge(request, all)
	if err := report.Write(out, request.JSON); err != nil {
		return false, err
	}
	return report.OK, r.store.Set(ctx, "collected", nil)
}

func (r rank) publishFacts(ctx context.Context, request Request, software Software) error {
	peers, err := client.Ask[proto.Peers](ctx, r.Session, proto.Locate{})
	if err != nil {
		return err
	}
	var f facts
	f.locate(peers.Blocks, r.Rank)
	// The links come first, while all machines are at the same point and do nothing else.
	if err := r.measureLinks(ctx, &f); err != nil {
		return err
	}
	f.examineMachine(request.PerNode, r.machine == 0)
	f.examineSoftware(ctx, software)
	data, err := json.Marshal(f)
	if err != nil {
		return err
	}
	return r.store.Set(ctx, fmt.Sprint("facts/", r.machine), data)
}

// locate finds the rank's machine, and all the agents on it.
func (f *facts) locate(blocks []proto.Block, rank int) {
	own := blocks[slices.IndexFunc(blocks, func(b proto.Block) bool {
		rank -= b.Count
		return rank < 0
	})]
	f.Host, f.Address = own.Host, own.Addr
	for _, b := range blocks {
		if b.Host == own.Host && b.Addr == own.Addr {
			f.Nodes = append(f.Nodes, b.Node)
			f.Ranks += b.Count
		}
	}
	f.Agents = len(f.Nodes)
}

func (r rank) collectFacts(ctx context.Context) ([]facts, error) {
	ctx, cancel := context.WithTimeout(ctx, factsTime)
	defer cancel()
	all := make([]facts, r.machines)
	for i := range all {
		data, err := r.store.Get(ctx, fmt.Sprint("facts/", i))
		if err == nil {
			err = json.Unmarshal(data, &all[i])
		}
		if err != nil {
			return nil, fmt.Errorf("machine %d of %d did not report within %s: %w", i, r.machines, job.Span(factsTime), err)
		}
	}
	return all, nil
}
