package collective

import (
	"math/big"
	"math/bits"
)

// This file decides whether ranks outnumber CPUs, in which case spinning only keeps a peer from running.

// checkOversubscription takes in the addresses that have come so far.
func (e *Endpoint) checkOversubscription() {
	e.mu.Lock()
	defer e.mu.Unlock()
	var neighbours []*big.Int
	onHost, unseen := 1, 0
	for rank, l := range e.links {
		if l == nil {
			continue
		}
		here := e.config.Hosts[rank] == e.config.Hosts[e.config.Rank]
		if here {
			onHost++
		}
		if c := l.address.Load(); c != nil && c.Kernel == e.address.Kernel {
			neighbours = append(neighbours, c.CPUs)
		} else if c == nil && here {
			unseen++
		}
	}
	e.oversubscribed.Store(0 < e.config.Quota && e.config.Quota < onHost || outnumbered(e.address.CPUs, neighbours, unseen))
}

// outnumbered reports whether the ranks that share any of this one's CPUs are more than the CPUs that they have between
// them. Neighbours whose CPUs are unseen count too, unless another shows that the ranks are bound apart.
func outnumbered(own *big.Int, neighbours []*big.Int, unseen int) bool {
	ranks, cpus := 1, new(big.Int).Set(own)
	for _, theirs := range neighbours {
		if new(big.Int).And(own, theirs).Sign() == 0 {
			unseen = 0
		} else {
			ranks++
			cpus.Or(cpus, theirs)
		}
	}
	count := 0
	for _, word := range cpus.Bits() {
		count += bits.OnesCount(uint(word))
	}
	return ranks+unseen > count
}
