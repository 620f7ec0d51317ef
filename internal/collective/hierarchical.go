package collective

// This file has the algorithms for a group that spans hosts, some of them with several ranks, or that has many
// ranks on one. They pass data in segments, so that the hosts' own work overlaps the network's and a leader's buffer
// is bounded.

const segment = 1 << 20

// matchCalls returns once every rank has begun the same call. On a single full mesh, the first round checks that.
func (c *call) matchCalls() *Error {
	if c.group.layout.hosts == nil {
		return nil
	}
	if c.header.Verb == allToAll { // or its first round would make the links one after another
		for _, l := range c.group.others {
			l.connect()
		}
	}
	return c.allReduceAcrossHosts(nil)
}

// pairing is for an exchange among all ranks that follows matchCalls. On a single full mesh it must involve all pairs.
func (l *layout) pairing() pairing {
	if l.hosts == nil {
		return allPairs
	}
	return pairsWithData
}

// reduceOnHost leaves the reduction of this host's src in its leader's dst.
func (c *call) reduceOnHost(dst, src []byte) *Error {
	l := c.group.layout
	if l.tree != nil {
		return c.reduceUp(l.tree, dst, src)
	}
	return c.reduce(l.local, dst, src, 0, 1)
}

// broadcastOnHost copies data from the rank at position root on this host to the others there.
func (c *call) broadcastOnHost(data []byte, root int) *Error {
	l := c.group.layout
	if l.tree == nil {
		return c.broadcast(l.local, data, root)
	}
	if root != 0 {
		if err := c.move(l.local, data, data, root, 0); err != nil {
			return err
		}
	}
	return c.broadcastDown(l.tree, data, l.local.me == root)
}

func (c *call) allReduceAcrossHosts(data []byte) *Error {
	g, l := c.group, c.group.layout
	for s := 0; s == 0 || s*segment < len(data); s++ {
		part := piece(data, s, segment)
		var err *Error
		if l.leaders == nil {
			err = c.reduceOnHost(nil, part)
		} else {
			c.pendingNext = l.leaders.others
			err = c.reduceOnHost(part, part)
			c.pendingNext = nil
			if err == nil {
				err = c.reduce(l.leaders, part, part, everyRank, len(g.ranks))
			}
		}
		if err == nil {
			err = c.broadcastOnHost(part, 0)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *call) reduceAcrossHosts(data []byte, root int) *Error {
	g, l := c.group, c.group.layout
	rootHost, rootLocal := l.locate(root)
	for s := range pieces(len(data), segment) {
		part := piece(data, s, segment)
		var staged, result []byte
		if l.leaders != nil {
			staged = grow(&g.staging, len(part))
		}
		if l.ownHost == rootHost {
			result = staged
		}
		err := c.reduceOnHost(staged, part)
		if err == nil && l.leaders != nil {
			err = c.reduce(l.leaders, result, staged, rootHost, len(g.ranks))
		}
		if err == nil && l.ownHost == rootHost {
			err = c.move(l.local, part, result, 0, rootLocal)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *call) broadcastAcrossHosts(data []byte, root int) *Error {
	l := c.group.layout
	rootHost, rootLocal := l.locate(root)
	for s := range pieces(len(data), segment) {
		part := piece(data, s, segment)
		var err *Error
		if l.ownHost == rootHost {
			err = c.broadcastOnHost(part, rootLocal)
		}
		if err == nil && l.leaders != nil {
			err = c.broadcast(l.leaders, part, rootHost)
		}
		if err == nil && l.ownHost != rootHost {
			err = c.broadcastOnHost(part, 0)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *layout) mostRanksPerHost() (n int) {
	for _, members := range l.hosts {
		n = max(n, len(members))
	}
	return n
}

// block is the part of data, size bytes for each rank of the group, that belongs to a host's j-th rank, if it has one.
func (l *layout) block(data []byte, size, host, j int) []byte {
	if j >= len(l.hosts[host]) {
		return nil
	}
	return piece(data, l.hosts[host][j], size)
}

// allGatherAcrossHosts completes data, in which each rank has its own block.
func (c *call) allGatherAcrossHosts(data []byte, size int) *Error {
	g, l := c.group, c.group.layout
	if l.tree != nil {
		return c.allGatherInTrees(data, size)
	}
	for j := range l.local.links {
		g.out[j], g.in[j] = piece(data, g.me, size), l.block(data, size, l.ownHost, j)
	}
	if err := c.exchange(l.local, pairsWithData); err != nil {
		return err
	}
	for j := range l.mostRanksPerHost() {
		if err := c.allGatherAmongLeaders(data, size, j); err != nil {
			return err
		}
		for host := range l.hosts {
			if block := l.block(data, size, host, j); host != l.ownHost && len(block) > 0 {
				if err := c.broadcast(l.local, block, 0); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// allGatherAmongLeaders gives each leader the blocks of every host's j-th rank.
func (c *call) allGatherAmongLeaders(data []byte, size, j int) *Error {
	g, l := c.group, c.group.layout
	if l.leaders == nil {
		return nil
	}
	for host := range l.hosts {
		g.out[host], g.in[host] = l.block(data, size, l.ownHost, j), l.block(data, size, host, j)
	}
	return c.exchange(l.leaders, pairsWithData)
}

// reduceScatterAcrossHosts serves every host's first rank, then every host's second, and so on.
func (c *call) reduceScatterAcrossHosts(dst, src []byte) *Error {
	g, l := c.group, c.group.layout
	if l.tree != nil {
		return c.reduceScatterInTrees(dst, src)
	}
	size := min(share(segment, len(l.hosts)), len(dst))
	var staging []byte
	if l.leaders != nil {
		staging = grow(&g.staging, size*len(l.hosts))
	}
	for s := 0; s*size < len(dst); s++ {
		for j := range l.mostRanksPerHost() {
			part := func(host int) []byte { return piece(l.block(src, len(dst), host, j), s, size) }
			staged := func(host int) []byte { return piece(piece(staging, host, size), 0, len(part(host))) }
			for host := range l.hosts {
				if err := c.reduce(l.local, staged(host), part(host), 0, 1); err != nil {
					return err
				}
			}
			if l.leaders != nil {
				for host := range l.hosts {
					g.out[host] = staged(host)
				}
				if err := c.reduceScatter(l.leaders, staged(l.ownHost), len(g.ranks)); err != nil {
					return err
				}
			}
			if j < len(l.local.links) {
				if err := c.move(l.local, piece(dst, s, size), staged(l.ownHost), 0, j); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
