package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/muster/muster/internal/collective/timing"
	"github.com/muster/muster/internal/store/c10d"
	"github.com/muster/muster/internal/wire"
)

const (
	// connectTime is how long a connection may take before it counts as dropped by a firewall.
	connectTime = 5 * time.Second
	// measureTime is enough for a link of 10 MB/s.
	measureTime  = 15 * time.Second
	measureBytes = 2 << 20
)

// contact is how a machine's neighbours know its first rank.
type contact struct {
	Rank          int
	Host, Address string
}

// measureLinks tries torch's store, and then a ring of the machines: all pairs would take a time that grows with them.
// It returns only errors of the job's own store.
func (r rank) measureLinks(ctx context.Context, f *facts) error {
	stored := make(chan error, 1)
	go func() { stored <- reachTorchStore(ctx) }()
	defer func() { f.StoreError = errorText(<-stored) }()

	own, _ := json.Marshal(contact{r.Rank, f.Host, f.Address})
	if err := r.store.Set(ctx, fmt.Sprint("contact/", r.machine), own); err != nil {
		return err
	}
	for _, from := range linksOf(r.machine, r.machines) {
		var ends [2]contact
		for i := range ends {
			data, err := r.store.Get(ctx, fmt.Sprint("contact/", (from+i)%r.machines))
			if err == nil {
				err = json.Unmarshal(data, &ends[i])
			}
			if err != nil {
				return err
			}
		}
		// Either end may have been held up by its other link, which must not count against this one.
		ready := []string{fmt.Sprint("ready/", from, "/", ends[0].Rank), fmt.Sprint("ready/", from, "/", ends[1].Rank)}
		if err := r.store.Set(ctx, fmt.Sprint("ready/", from, "/", r.Rank), nil); err != nil {
			return err
		}
		if err := r.store.Wait(ctx, ready...); err != nil {
			return err
		}
		link, err := r.measure(ctx, fmt.Sprint("link ", from), ends[0], ends[1])
		if from == r.machine {
			f.Link, f.LinkError = link, errorText(err)
		}
	}
	return nil
}

// linksOf lists a machine's links, each by the machine that it starts from. Even links come first, so that the whole
// ring takes two or three rounds and no machine is in two measurements at once.
func linksOf(machine, machines int) []int {
	before := (machine + machines - 1) % machines
	switch {
	case machines == 1:
		return nil
	case machines == 2:
		return []int{0}
	case machine%2 == 1 || machine == machines-1: // the last of an odd number closes the ring in a third round
		return []int{before, machine}
	}
	return []int{machine, before}
}

func (r rank) measure(ctx context.Context, name string, from, to contact) (*Link, error) {
	pair, err := r.All().Subgroup(name, []int{from.Rank, to.Rank})
	if err != nil {
		return nil, err
	}
	connecting, cancel := context.WithTimeout(ctx, connectTime)
	defer cancel()
	group, err := pair.Open(connecting)
	if err == nil {
		err = group.Barrier(connecting)
	}
	if connecting.Err() != nil {
		err = fmt.Errorf("no answer within %s", connectTime)
	}
	if err != nil {
		return nil, fmt.Errorf("its ranks cannot connect to those on %s (%s): %w", to.Host, to.Address, err)
	}

	ctx, cancel = context.WithTimeout(ctx, measureTime)
	defer cancel()
	barrier, err := timing.Measure(ctx, group, "broadcast", 0)
	var transfer float64
	if err == nil {
		transfer, err = timing.Measure(ctx, group, "broadcast", measureBytes)
	}
	if ctx.Err() != nil { // as when small packets pass and large ones do not
		err = fmt.Errorf("it took over %s, so check that both ends have the same MTU", measureTime)
	}
	if err != nil {
		return nil, fmt.Errorf("its ranks connect to those on %s (%s), but cannot send data: %w", to.Host, to.Address, err)
	}
	return &Link{From: from.Host, To: to.Host, Latency: barrier / 1e6, Bandwidth: measureBytes / transfer * 1e6}, nil
}

func reachTorchStore(ctx context.Context) error {
	err := c10d.Ping(ctx, net.JoinHostPort(os.Getenv("MASTER_ADDR"), os.Getenv("MASTER_PORT")), connectTime)
	if err == nil {
		return nil
	}
	return errors.New(wire.Why(err))
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
