package collective

import (
	"math/big"
	"testing"
)

func TestOversubscription(t *testing.T) {
	for _, c := range []struct {
		name           string
		cpus           []int64 // masks, by rank
		quota          int
		group          []int // of the ranks that rank 0 meets
		oversubscribed bool
	}{
		{"a CPU for each", []int64{0b11, 0b11}, 0, []int{0, 1}, false},
		{"too many", []int64{0b11, 0b11, 0b11}, 0, []int{0, 1, 2}, true},
		{"too many, some never met", []int64{0b11, 0b11, 0b11}, 0, []int{0, 1}, true},
		{"bound apart", []int64{0b1, 0b10, 0b100}, 0, []int{0, 1, 2}, false},
		{"bound apart, some never met", []int64{0b1, 0b10, 0b100}, 0, []int{0, 1}, false},
		{"bound together", []int64{0b1, 0b1110, 0b1}, 0, []int{0, 1, 2}, true},
		{"overlapping", []int64{0b1, 0b11}, 0, []int{0, 1}, false},
		{"within the quota", []int64{0b1, 0b10}, 2, []int{0, 1}, false},
		{"beyond the quota", []int64{0b1, 0b10}, 1, []int{0, 1}, true},
	} {
		w := planWorld(t, len(c.cpus), network{c.name, func(config *Config) {
			config.cpus, config.Quota = big.NewInt(c.cpus[config.Rank]), c.quota
		}})
		for _, rank := range c.group {
			w.open(rank)
		}
		w.must(func(_ int, world *Group) error {
			g, _ := world.endpoint.Group("some", c.group)
			return g.Barrier(w.ctx)
		})
		w.endpoints[0].Close() // which waits for the judging
		if got := w.endpoints[0].oversubscribed.Load(); got != c.oversubscribed {
			t.Errorf("%s: oversubscribed is %v", c.name, got)
		}
	}
}
