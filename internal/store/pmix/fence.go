package pmix

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/muster/muster/internal/job"
)

// members turns a list of processes into the one form that all who name the same set will have. Open MPI 4 lists every
// rank, its own side first, where 5 sorts them and may name a whole namespace.
func (c *client) members(ctx context.Context, procs []proc) (members []job.MPIRanks, _ error) {
	listed := map[string][]int{}
	for _, p := range procs {
		listed[p.namespace] = append(listed[p.namespace], int(p.rank))
	}
	for _, namespace := range slices.Sorted(maps.Keys(listed)) {
		layout, err := c.describeNamespace(ctx, namespace)
		if err != nil {
			return nil, err
		}
		ranks := slices.Compact(slices.Sorted(slices.Values(listed[namespace])))
		last := ranks[len(ranks)-1]
		if last != allRanks && last >= layout.Size() {
			return nil, ErrAbsent
		}
		if last == allRanks || len(ranks) == layout.Size() {
			ranks = nil
		}
		members = append(members, job.MPIRanks{World: layout.Number, Ranks: ranks})
	}
	return members, nil
}

// meet returns when all the processes have come with the same tag.
func (c *client) meet(ctx context.Context, tag string, procs []proc) (members []job.MPIRanks, number int, err error) {
	if members, err = c.members(ctx, procs); err == nil {
		number, err = c.backend.Fence(ctx, tag, members)
	}
	return members, number, err
}

// fence sends no data with its reply, even if asked to. Clients then get what they need.
func (c *client) fence(d *decoder) answer {
	procs, options := d.procs(), d.infos()
	return acts(func(ctx context.Context) error {
		members, err := c.members(ctx, procs)
		if err != nil {
			return err
		}
		if len(members) == 0 || len(members) == 1 && members[0].World == c.world.Number && members[0].Ranks == nil {
			return c.backend.Barrier(ctx)
		}
		_, err = c.backend.Fence(ctx, "fence", members)
		return err
	}).within(options)
}

func (c *client) connect(d *decoder) answer {
	procs, options := d.procs(), d.infos() // later clients add their data, which they have committed too
	return answer(func(ctx context.Context) (encoder, error) {
		members, _, err := c.meet(ctx, "connect", procs)
		reply := success.encode()
		for _, some := range members {
			if layout, err := c.describe(ctx, some.World); err == nil && some.World != c.world.Number {
				reply = reply.field().bytes(c.worldInfo(layout))
			}
		}
		return reply, err
	}).within(options)
}

func (c *client) disconnect(d *decoder) answer {
	procs, options := d.procs(), d.infos()
	return acts(func(ctx context.Context) error {
		_, _, err := c.meet(ctx, "disconnect", procs)
		return err
	}).within(options)
}

// Open MPI 5 makes a group for each communicator that has no parent, as in an MPI session, in order to get a context
// that is unique in the job. Each rank also tells its own number for the communicator, which others may ask for.
const contextKey, localIDKey = "pmix.grp.ctxid", "pmix.grp.lclid"

func groupKey(groupContext, rank int) string { return fmt.Sprintf("pmix/%d/%d", rank, groupContext) }

func (c *client) constructGroup(d *decoder) answer {
	name, procs, options := d.field().string(), d.procs(), d.infos()
	return answer(func(ctx context.Context) (encoder, error) {
		_, number, err := c.meet(ctx, "construct "+name, procs)
		if id := options.find("pmix.grp.info").nested.find(localIDKey); err == nil && id.key != "" {
			const qualifier = 8 // a flag
			pair := encoder{}.pair("pmix.qual.val", typeArray).kind(typeInfo).size(2)
			pair = append(pair.string(localIDKey).uint32(0), id.encoded...)
			pair = pair.string(contextKey).uint32(qualifier).kind(typeSize).size(number)
			err = c.backend.Put(ctx, groupKey(number, c.rank), pair)
		}
		reply := success.encode().list(len(procs))
		for _, p := range procs {
			reply = reply.proc(p)
		}
		return reply.field().size(number), err
	}).within(options)
}

func (c *client) destructGroup(d *decoder) answer {
	name, procs, options := d.field().string(), d.procs(), d.infos()
	return acts(func(ctx context.Context) error {
		_, _, err := c.meet(ctx, "destruct "+name, procs)
		return err
	}).within(options)
}
