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
		c.data, c.world.committed[c.rank] = data, data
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
		found, err := c.fetch(ctx, layout, rank, !options.isSet("pmix.immediate"))
		reply := success.encode()
		for rank, data := range found {
			reply = reply.field().bytes(c.encodeData(layout, rank, data))
		}
		return reply, err
	}).within(options)
}

// fetch returns a rank's data. The first time that is a rank under this agent, it adds that of all the others there,
// since a client that sets up shared memory would ask for each in turn.
func (c *client) fetch(ctx context.Context, layout job.MPIWorld, rank int, wait bool) (map[int]rankData, error) {
	w := c.world
	w.mu.Lock()
	data, here := w.committed[rank]
	here = here && layout.Number == w.Number
	found := map[int]rankData{rank: data}
	if here {
		c.sentNeighbours.Do(func() { maps.Copy(found, w.committed) })
	}
	w.mu.Unlock()
	if here {
		return found, nil
	}
	value, err := c.backend.GetIn(ctx, layout.Number, dataKey(rank), wait)
	d := &decoder{rest: value}
	return map[int]rankData{rank: {d.bytes(), d.bytes()}}, err
}

func (c *client) encodeData(layout job.MPIWorld, rank int, data rankData) encoder {
	e := encoder{}.field().proc(proc{Namespace(c.world.Job, layout.Number), uint32(rank)})
	e = append(appendRankPairs(e, layout, rank), data.remote...)
	if block, _ := layout.BlockOf(rank); block.HostNumber == c.block.HostNumber {
		e = append(e, data.local...)
	}
	return e
}
