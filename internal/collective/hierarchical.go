package collective

// This file has the algorithms for a group that spans machines, some of them with several ranks. They pass data in
// segments, so that the machines' own work overlaps the network's and a leader's buffer is bounded.

const segment = 1 << 20

// meet returns once every rank is known to have begun the same call. On a single team, the first round does that.
func (c *call) meet() *Error {
	if c.group.layout.machines == nil {
		return nil
	}
	return c.allReduceAcross(nil)
}

// pairing is for an exchange among all ranks that follows meet, and must do its job on a single team.
func (l *layout) pairing() pairing {
	if l.machines == nil {
		return allPairs
	}
	return busyPairs
}

func (c *call) allReduceAcross(data []byte) *Error {
	g, l := c.group, c.group.layout
	for s := 0; s == 0 || s*segment < len(data); s++ {
		part := piece(data, s, segment)
		var err *Error
		if l.leaders == nil {
			err = c.reduce(l.local, nil, part, 0, 1)
		} else {
			c.owedNext = l.leaders.others
			err = c.reduce(l.local, part, part, 0, 1)
			c.owedNext = nil
			if err == nil {
				err = c.reduce(l.leaders, part, part, everyRank, len(g.ranks))
			}
		}
		if err == nil {
			err = c.broadcast(l.local, part, 0)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *call) reduceAcross(data []byte, root int) *Error {
	g, l := c.group, c.group.layout
	rootMachine, rootLocal := l.locate(root)
	for s := range pieces(len(data), segment) {
		part := piece(data, s, segment)
		var staged, result []byte
		if l.leaders != nil {
			staged = grow(&g.staging, len(part))
		}
		if l.home == rootMachine {
			result = staged
		}
		err := c.reduce(l.local, staged, part, 0, 1)
		if err == nil && l.leaders != nil {
			err = c.reduce(l.leaders, result, staged, rootMachine, len(g.ranks))
		}
		if err == nil && l.home == rootMachine {
			err = c.move(l.local, part, result, 0, rootLocal)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *call) broadcastAcross(data []byte, root int) *Error {
	l := c.group.layout
	rootMachine, rootLocal := l.locate(root)
	for s := range pieces(len(data), segment) {
		part := piece(data, s, segment)
		var err *Error
		if l.home == rootMachine {
			err = c.broadcast(l.local, part, rootLocal)
		}
		if err == nil && l.leaders != nil {
			err = c.broadcast(l.leaders, part, rootMachine)
		}
		if err == nil && l.home != rootMachine {
			err = c.broadcast(l.local, part, 0)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// depth is the most ranks that any machine has.
func (l *layout) depth() (n int) {
	for _, members := range l.machines {
		n = max(n, len(members))
	}
	return n
}

// block is the part of data, size bytes for each rank of the group, that belongs to a machine's j-th rank, if it has one.
func (l *layout) block(data []byte, size, machine, j int) []byte {
	if j >= len(l.machines[machine]) {
		return nil
	}
	return piece(data, l.machines[machine][j], size)
}

// allGatherAcross completes data, in which each rank has its own block.
func (c *call) allGatherAcross(data []byte, size int) *Error {
	g, l := c.group, c.group.layout
	for j := range l.local.links {
		g.out[j], g.in[j] = piece(data, g.me, size), l.block(data, size, l.home, j)
	}
	if err := c.exchange(l.local, busyPairs); err != nil {
		return err
	}
	for j := range l.depth() {
		if l.leaders != nil {
			for machine := range l.machines {
				g.out[machine], g.in[machine] = l.block(data, size, l.home, j), l.block(data, size, machine, j)
			}
			if err := c.exchange(l.leaders, busyPairs); err != nil {
				return err
			}
		}
		for machine := range l.machines {
			if block := l.block(data, size, machine, j); machine != l.home && len(block) > 0 {
				if err := c.broadcast(l.local, block, 0); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// reduceScatterAcross serves every machine's first rank, then every machine's second, and so on.
func (c *call) reduceScatterAcross(dst, src []byte) *Error {
	g, l := c.group, c.group.layout
	size := min(share(segment, len(l.machines)), len(dst))
	var staging []byte
	if l.leaders != nil {
		staging = grow(&g.staging, size*len(l.machines))
	}
	for s := 0; s*size < len(dst); s++ {
		for j := range l.depth() {
			part := func(machine int) []byte { return piece(l.block(src, len(dst), machine, j), s, size) }
			staged := func(machine int) []byte { return piece(piece(staging, machine, size), 0, len(part(machine))) }
			for machine := range l.machines {
				if err := c.reduce(l.local, staged(machine), part(machine), 0, 1); err != nil {
					return err
				}
			}
			if l.leaders != nil {
				for machine := range l.machines {
					g.out[machine] = staged(machine)
				}
				if err := c.reduceScatter(l.leaders, staged(l.home), len(g.ranks)); err != nil {
					return err
				}
			}
			if j < len(l.local.links) {
				if err := c.move(l.local, piece(dst, s, size), staged(l.home), 0, j); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
