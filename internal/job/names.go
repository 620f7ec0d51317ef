package job

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// This file finds gangs by name, and names them to the user. That of a job without --role is never named.

// MaxRoles is how many gangs a user may describe.
const MaxRoles = 64

// CheckRoleName refuses a name that could not be part of a label, a path and a list of ranks.
func CheckRoleName(name string) error {
	letter := func(r rune) bool { return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' }
	foreign := func(r rune) bool { return !letter(r) && !strings.ContainsRune("0123456789_-", r) }
	switch {
	case name == "" || len(name) > 32 || !letter(rune(name[0])) || strings.ContainsFunc(name, foreign):
		return fmt.Errorf("%q cannot name a role: give a letter, and then up to 31 letters, digits, - and _", name)
	case strings.HasPrefix(name, spawnPrefix):
		return fmt.Errorf("names that begin with %q are for the roles that MPI ranks spawn: choose another", spawnPrefix)
	case name == GangName:
		return fmt.Errorf("%q is the role of a job that has no --role: choose another name", name)
	}
	return nil
}

// Shown is a role's name where the user is told it, and else empty.
func Shown(role string) string {
	if role == GangName {
		return ""
	}
	return role
}

// Label is how commands and labels name ranks: "2", or "trainer:2".
func Label(role, ranks string) string {
	if Shown(role) == "" {
		return ranks
	}
	return role + ":" + ranks
}

// CutRole parts a Label. The role is empty if it names none.
func CutRole(label string) (role, ranks string) {
	if role, ranks, named := strings.Cut(label, ":"); named {
		return role, ranks
	}
	return "", label
}

// About begins a sentence with the role that its ranks belong to.
func About(role, sentence string) string {
	if Shown(role) == "" || sentence == "" {
		return sentence
	}
	return "role " + role + ": " + sentence
}

// NamedIn is Named for a sentence that is not about the role: "rank 2 of role trainer".
func (s RankSet) NamedIn(role string) string {
	if Shown(role) == "" {
		return s.Named()
	}
	return s.Named() + " of role " + role
}

// Gangs lists the roles that have ranks, in the order in which they fill the machines.
func (s Spec) Gangs() []Role {
	return slices.DeleteFunc(slices.Clone(s.Roles), func(r Role) bool { return !r.IsGang() })
}

// HasRoles reports whether the user has named the gangs, and so given each its size.
func (s Spec) HasRoles() bool { return Shown(s.Gang().Name) != "" }

// Ranks is the size of all gangs together, or 0 if that is left to the nodes.
func (s Spec) Ranks() (ranks int) {
	for _, r := range s.Roles {
		ranks += r.Ranks
	}
	return ranks
}

// Shape lists the named gangs with their sizes, as in "trainer=4 generator=2".
func (s Spec) Shape() string {
	var parts []string
	for _, r := range s.Gangs() {
		if Shown(r.Name) != "" {
			parts = append(parts, r.Name+"="+strconv.Itoa(r.Ranks))
		}
	}
	return strings.Join(parts, " ")
}

// NoRole is the error for a name that none of these gangs has.
func NoRole(name string, gangs []string) error {
	if len(gangs) == 1 && gangs[0] == GangName {
		return fmt.Errorf("the job has no role %.40q: it was started without --role", name)
	}
	return fmt.Errorf("the job has no role %.40q: it has %s", name, strings.Join(gangs, ", "))
}

// FindGang returns the gang of this name.
func (s Spec) FindGang(name string) (Role, error) {
	var names []string
	for _, r := range s.Gangs() {
		if r.Name == name {
			return r, nil
		}
		names = append(names, r.Name)
	}
	return Role{}, NoRole(name, names)
}
