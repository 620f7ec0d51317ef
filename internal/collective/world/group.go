package world

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/reduce"
)

const worldName = "world"

// Group is a named list of ranks, among them this one. Its fields never change.
type Group struct {
	World *World
	Name  string
	Rank  int   // this rank's position
	Ranks []int // in the world

	opened atomic.Pointer[collective.Group]
}

// Open returns the group's collectives. The first call on any group starts listening for the other ranks.
func (g *Group) Open(ctx context.Context) (*collective.Group, error) {
	if b := g.World.bridge; b != nil {
		b.used.Store(true)
	}
	if opened := g.opened.Load(); opened != nil {
		return opened, nil
	}
	endpoint, err := g.World.open(ctx)
	if err != nil {
		return nil, err
	}
	opened, err := endpoint.Group(g.Name, g.Ranks)
	g.opened.Store(opened)
	return opened, err
}

// Lookup returns the group with this name, or nil. Each bridge names its own parts, so w's come first, then those of
// the role's world, and then those of the oldest bridge that has the name.
func (w *World) Lookup(name string) *Group {
	for _, in := range append([]*World{w, w.Home()}, w.Home().openBridges()...) {
		if g := in.ownGroup(name); g != nil {
			return g
		}
	}
	return nil
}

func (w *World) ownGroup(name string) *Group {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.named[name]
}

// Forget frees the group's name and its buffers, unless it is the world. It closes a bridge.
func (g *Group) Forget() {
	w := g.World
	if w.bridge != nil && g == w.all {
		w.Home().closeBridges(func(b *World) bool { return b == w })
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if g != w.all && w.named[g.Name] == g {
		delete(w.named, g.Name)
		if opened := g.opened.Load(); opened != nil {
			opened.Trim()
		}
	}
}

// Subgroup returns the group of these members of g, in this order, or nil if this rank is not among them.
func (g *Group) Subgroup(name string, members []int) (*Group, error) {
	seen := make([]bool, len(g.Ranks))
	for _, member := range members {
		switch {
		case member < 0 || member >= len(g.Ranks):
			return nil, fmt.Errorf("group %q: there is no rank %d in a group of %d", name, member, len(g.Ranks))
		case seen[member]:
			return nil, fmt.Errorf("group %q lists rank %d twice", name, member)
		}
		seen[member] = true
	}
	if !seen[g.Rank] {
		return nil, nil
	}
	groups := []*Group{g.part(name, members)}
	if err := g.World.register(groups); err != nil {
		return nil, err
	}
	return groups[0], nil
}

func (g *Group) part(name string, members []int) *Group {
	part := &Group{World: g.World, Name: name, Rank: slices.Index(members, g.Rank)}
	for _, member := range members {
		part.Ranks = append(part.Ranks, g.Ranks[member])
	}
	return part
}

// register names all of the groups or none. It replaces those that exist already with the ones that do.
func (w *World) register(groups []*Group) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for i, g := range groups {
		switch old := w.named[g.Name]; {
		case g.Name == "":
			return errors.New("a group needs a name")
		case old == nil:
		case slices.Equal(old.Ranks, g.Ranks) && old.World == w:
			groups[i] = old
		default:
			return fmt.Errorf("the name %q belongs to the group of ranks %v: close that one before naming ranks %v so",
				g.Name, old.Ranks, g.Ranks)
		}
	}
	for _, g := range groups {
		w.named[g.Name] = g
	}
	return nil
}

// Split is a collective. It returns the group of the members that gave this color, ordered by key and then by rank,
// or nil if color is negative.
func (g *Group) Split(ctx context.Context, name string, color, key int) (*Group, error) {
	g.Drain(ctx, Collectives)
	opened, err := g.Open(ctx)
	if err != nil {
		return nil, err
	}
	type choice struct{ color, key int64 }
	const size = int(unsafe.Sizeof(choice{}))
	choices := make([]choice, len(g.Ranks))
	choices[g.Rank] = choice{int64(color), int64(key)}
	all := unsafe.Slice((*byte)(unsafe.Pointer(&choices[0])), len(choices)*size)
	if err := opened.AllGather(ctx, all, all[g.Rank*size:][:size], reduce.Int64); err != nil || color < 0 {
		return nil, err
	}
	var members []int
	for member, theirs := range choices {
		if theirs.color == int64(color) {
			members = append(members, member)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(choices[a].key, choices[b].key) })
	return g.Subgroup(name, members)
}

// Axis is one dimension of a mesh.
type Axis struct {
	Name string
	Size int
}

// Mesh lays the members out on a grid whose last axis changes fastest, and returns for each axis the group of the
// ranks that differ from this one along it alone.
func (g *Group) Mesh(axes []Axis) ([]*Group, error) {
	stride := len(g.Ranks)
	groups := make([]*Group, len(axes))
	for i, axis := range axes {
		if slices.ContainsFunc(axes[:i], func(earlier Axis) bool { return earlier.Name == axis.Name }) {
			return nil, fmt.Errorf("a mesh has two axes named %q", axis.Name)
		}
		if axis.Size < 1 || stride%axis.Size != 0 {
			return nil, g.misfit(axes)
		}
		stride /= axis.Size
		first := g.Rank - g.Rank/stride%axis.Size*stride
		members := make([]int, axis.Size)
		for j := range members {
			members[j] = first + j*stride
		}
		groups[i] = g.part(axis.Name, members)
	}
	if stride != 1 {
		return nil, g.misfit(axes)
	}
	if err := g.World.register(groups); err != nil {
		return nil, err
	}
	return groups, nil
}

func (g *Group) misfit(axes []Axis) error {
	shape := make([]string, len(axes))
	for i, axis := range axes {
		shape[i] = fmt.Sprintf("%s=%d", axis.Name, axis.Size)
	}
	return fmt.Errorf("the mesh (%s) does not fit a group of %d", strings.Join(shape, ", "), len(g.Ranks))
}
