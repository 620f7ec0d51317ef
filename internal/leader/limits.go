package leader

import (
	"errors"
	"fmt"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// What peers may make the leader hold. docs/limits.md lists these with the others.
const (
	maxClients = 16 * job.MaxRanksPerNode // of one agent
	// maxPoolTasks takes in those of drivers that have left.
	maxPoolTasks = 16 * proto.MaxTasks
	// debtsPerRank is above the item and the two streams of output that a rank has on their way to a driver.
	debtsPerRank = 16
	maxSurveys   = 4 // of one client
	// maxWaitBytes lets one client wait for a key of each of a million ranks.
	maxWaitBytes = 256 << 20
)

var errCallInUse = errors.New("an earlier request with this number is still unanswered")

// checkLimits refuses a request that would make the leader hold too much for this client.
func (c *client) checkLimits(f wire.Frame) error {
	switch m := f.Message.(type) {
	case proto.Get:
		return c.checkWait(f.Call, m.Key)
	case proto.Wait:
		return c.checkWait(f.Call, m.Keys...)
	case proto.Barrier, proto.Open:
		return c.checkWait(f.Call)
	case proto.Inspect:
		if c.surveys >= maxSurveys {
			return fmt.Errorf("%d inspections of this client are under way already", maxSurveys)
		}
	case proto.Visit:
		if c.visit != 0 || f.Call == 0 {
			return errors.New("a client may make one visit")
		}
	}
	return nil
}

func (c *client) checkWait(call uint64, keys ...[]byte) error {
	switch {
	case c.waits[call] != nil:
		return errCallInUse
	case len(c.waits) >= proto.MaxWaits:
		return fmt.Errorf("%d requests of this client are waiting already", proto.MaxWaits)
	case c.waitBytes+keyBytes(keys) > maxWaitBytes:
		return fmt.Errorf("the keys that this client waits for would take more than %d bytes", maxWaitBytes)
	}
	for _, key := range keys {
		if len(key) > store.MaxKeySize { // nobody could set it
			return store.CheckSize(string(key), 0)
		}
	}
	return nil
}

func keyBytes[Key string | []byte](keys []Key) (bytes int) {
	for _, key := range keys {
		bytes += store.WaitOverhead + len(key)
	}
	return bytes
}

// credible reports whether a message from an agent speaks only of what is that agent's.
func (l *Leader) credible(s *seat, message any) bool {
	index := s.join.Node.Index
	owns := func(rank int) bool {
		switch {
		case l.Spec.Mode == job.Join:
			return rank == index
		case rank == job.Driver || rank == job.Epilogue:
			return index == 0 && l.plan.Size > 0 && !l.Spec.Driver.IsZero()
		case rank < 0 && rank != job.Sidecar || max(rank, 0) >= l.plan.Size:
			return false
		}
		return l.plan.ShareOf(max(rank, 0)).Node.Index == index
	}
	switch m := message.(type) {
	case job.Exited:
		return owns(m.Exit.Rank)
	case job.Raised:
		return owns(m.Rank)
	case job.Cleared:
		return m.Node == index
	}
	return l.seats[index] == s
}
