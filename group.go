package muster

import (
	"context"
	"slices"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/world"
	"github.com/muster/muster/internal/wire/client"
)

// Group is a named list of ranks that do collectives together. Its members must make the same collective calls in
// the same order, one at a time. [Send], [Recv] and the calls of other groups may run beside those, on other
// goroutines or as a [Request]. All groups of a world share its links.
//
// The ranks that calls take are positions in the group; those in errors are the world's. A call that fails on one
// member fails on the others too, with the same cause, and so do the group's later calls. In a pool, that lasts until
// the task ends.
type Group struct {
	group *world.Group
	ref   *worldRef
	owner bool // Close releases ref
}

// Name is the name that the group was made with, or "world".
func (g *Group) Name() string { return g.group.Name }

// Rank is this process's number in the group.
func (g *Group) Rank() int { return g.group.Rank }

// Size is the number of ranks in the group.
func (g *Group) Size() int { return len(g.group.Ranks) }

// Ranks lists the members by their numbers in the world.
func (g *Group) Ranks() []int { return slices.Clone(g.group.Ranks) }

// Store returns the store of this rank's role.
func (g *Group) Store() *Store { return &Store{client.Store{Session: g.group.World.Home().Session}, g} }

// Barrier returns when every member has called it.
func (g *Group) Barrier(ctx context.Context) error {
	return g.do(ctx, func(c *collective.Group) error { return c.Barrier(ctx) })
}

// Split is a collective that parts the group. It returns the group of the members that gave the same color, ordered
// by key and then by rank. A member that gives a negative color gets nil.
func (g *Group) Split(ctx context.Context, name string, color, key int) (*Group, error) {
	if g.ref.released.Load() {
		return nil, ErrClosed
	}
	part, err := g.group.Split(ctx, name, color, key)
	return g.derive(part), g.explain(err)
}

// Subgroup returns the group of these members, in this order, without waiting for them. Each of them must ask for it
// by the same name and list. Any other rank need not, and gets nil if it does.
//
// A name means one group in a process: the same ranks again give the same group, and others an error.
func (g *Group) Subgroup(name string, ranks ...int) (*Group, error) {
	part, err := g.group.Subgroup(name, ranks)
	return g.derive(part), err
}

// Axis is one dimension of a mesh.
type Axis struct {
	_    struct{} // literals must name their fields, so that more can be added
	Name string
	Size int
}

// Mesh lays the members out on a grid whose last axis changes fastest, without waiting for them. For each axis it
// returns a group of that name: the ranks that differ from this one along that axis alone.
func (g *Group) Mesh(axes ...Axis) (map[string]*Group, error) {
	shape := make([]world.Axis, len(axes))
	for i, axis := range axes {
		shape[i] = world.Axis{Name: axis.Name, Size: axis.Size}
	}
	parts, err := g.group.Mesh(shape)
	if err != nil {
		return nil, err
	}
	mesh := map[string]*Group{}
	for _, part := range parts {
		mesh[part.Name] = g.derive(part)
	}
	return mesh, nil
}

// Lookup finds a group that any part of this process has made in the same world.
func (g *Group) Lookup(name string) (group *Group, found bool) {
	group = g.derive(g.group.World.Lookup(name))
	return group, group != nil
}

// Close, on the group that [Init] or [Join] returned, ends that group and those got from it: their calls fail with
// [ErrClosed]. On any other group it frees the name, and the memory once nothing refers to the group; a bridge
// also ends. It may be called again.
func (g *Group) Close() error {
	if g.owner {
		g.ref.release()
	} else {
		g.group.Forget()
	}
	return nil
}

func (g *Group) derive(part *world.Group) *Group {
	if part == nil {
		return nil
	}
	return &Group{group: part, ref: g.ref}
}

// do makes a blocking collective call.
func (g *Group) do(ctx context.Context, call func(*collective.Group) error) error {
	return g.doIn(ctx, world.Collectives, call)
}

func (g *Group) doIn(ctx context.Context, queue world.Queue, call func(*collective.Group) error) error {
	if g.ref.released.Load() {
		return ErrClosed
	}
	g.group.Drain(ctx, queue)
	opened, err := g.group.Open(ctx)
	if err == nil {
		err = call(opened)
	}
	return g.explain(err)
}

func (g *Group) explain(err error) error {
	if err == nil {
		return nil
	}
	return publicError(g.group.World.Explain(err))
}
