package pmix

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/job"
)

// rankData is the encoded pairs that a rank has committed, for those on its host and for those elsewhere.
type rankData struct{ local, remote []byte }

func dataKey(rank int) string { return "pmix/" + strconv.Itoa(rank) }

// extend adds a commit to the earlier ones, which most clients repeat in it. Of two values for a key, the later counts.
func extend(earlier, later []byte) []byte {
	if bytes.HasPrefix(later, earlier) {
		return later
	}
	return slices.Concat(earlier, later)
}

func (c *client) commit(d *decoder) answer {
	const localScope = 1
	data := c.data
	for len(d.rest) > 0 {
		scope := d.field().number(1)
		d.field().number(1) // the kind of buffer
		if pairs := d.bytes(); scope == localScope {
			data.local = extend(data.local, pairs)
		} else {
			data.remote = extend(data.remote, pairs)
		}
	}
	return acts(func(ctx context.Context) error {
		if err := c.backend.Put(ctx, dataKey(c.rank), encoder{}.bytes(data.local).bytes(data.remote)); err != nil {
			return err
		}
		c.world.mu.Lock()
		defer c.world.mu.Unlock()
		c.data, c.world.committed[c.rank] = data, c.encodeData(c.layout, c.rank, data)
		return nil
	})
}

// get replies with all that a rank has committed, whichever key the client is after.
func (c *client) get(d *decoder) answer {
	namespace, rank, options, key := d.field().string(), int(d.field().number(4)), d.infos(), ""
	if len(d.rest) > 0 {
		key = d.field().string()
	}
	return answer(func(ctx context.Context) (encoder, error) {
		layout, err := c.describeNamespace(ctx, namespace)
		if err != nil {
			return nil, err
		}
		pairs := encoder{}.field().proc(proc{namespace, uint32(rank)})
		_, isRank := layout.BlockOf(rank)
		switch {
		case rank == allRanks:
			return success.encode().field().bytes(c.appendWorldPairs(pairs, layout)), nil
		case !isRank:
			return nil, ErrAbsent
		case key == localIDKey:
			pair, err := c.backend.GetIn(ctx, layout.Number, groupKey(int(options.find(contextKey).number), rank), true)
			return success.encode().field().bytes(append(pairs, pair...)), err
		case strings.HasPrefix(key, "pmix."): // the server's to give, and no rank's
			return success.encode().field().bytes(appendRankPairs(pairs, layout, rank)), nil
		}
		if reply := c.neighbours(layout, rank); reply != nil {
			return reply, nil
		}
		value, err := c.backend.GetIn(ctx, layout.Number, dataKey(rank), !options.isSet("pmix.immediate"))
		stored := &decoder{rest: value}
		return append(success.encode(), c.encodeData(layout, rank, rankData{stored.bytes(), stored.bytes()})...), err
	}).within(options)
}

// neighbours returns the reply for a rank that has committed under this agent. The first time, it adds the data of
// all the others there, since a client that sets up shared memory would ask for each in turn.
func (c *client) neighbours(layout job.MPIWorld, rank int) encoder {
	w := c.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if layout.Number != w.Number || w.committed[rank] == nil {
		return nil
	}
	if c.sentNeighbours {
		return slices.Concat(success.encode(), w.committed[rank])
	}
	c.sentNeighbours = true
	return slices.Concat(slices.AppendSeq([]encoder{success.encode()}, maps.Values(w.committed))...)
}

// encodeData makes the field that tells the client a rank's data.
func (c *client) encodeData(layout job.MPIWorld, rank int, data rankData) encoder {
	e := encoder{}.field().proc(proc{Namespace(c.world.Job, layout.Number), uint32(rank)})
	e = append(appendRankPairs(e, layout, rank), data.remote...)
	if block, _ := layout.BlockOf(rank); block.HostNumber == c.block.HostNumber {
		e = append(e, data.local...)
	}
	return encoder{}.field().bytes(e)
}
