package muster

import (
	"context"
	"slices"

	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Role is the name of this rank's role, which is "default" in a job without --role. It is empty in a process that muster
// did not start as a rank.
func Role() string {
	if _, inside := client.Inside(); !inside {
		return ""
	}
	return client.Self().Role
}

// Members is some ranks of one role.
type Members struct {
	_     struct{} // literals must name their fields, so that more can be added
	Role  string
	Ranks []int // nil for all of them
}

// Bridge returns a group across roles, whose ranks are the members in the order given. Each of them must ask for it by
// the same name and list. Any other rank need not, and gets nil if it does. Bridge waits for nobody; the group's first
// call does. The group ends with world, and the ranks in its errors are positions in it.
//
// Once a member has died or its role has begun a new attempt, calls fail with a [RankDiedError] that says so. After
// any failure, Bridge gives a new group. Until then the same name gives the same one.
func Bridge(ctx context.Context, world *Group, name string, members ...Members) (*Group, error) {
	if world.ref.released.Load() {
		return nil, ErrClosed
	}
	parts := make([]proto.Part, len(members))
	for i, m := range members {
		parts[i] = proto.Part{Role: m.Role, Ranks: slices.Clone(m.Ranks)}
	}
	bridge, err := world.group.World.Bridge(ctx, name, parts)
	return world.derive(bridge), world.explain(err)
}
