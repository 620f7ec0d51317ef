// Package environ edits lists of KEY=VALUE. No function changes its arguments.
package environ

import (
	"slices"
	"strings"
)

// Key is the name in one KEY=VALUE.
func Key(variable string) string {
	key, _, _ := strings.Cut(variable, "=")
	return key
}

// Get returns a variable's value, which is empty if it is not set.
func Get(env []string, key string) string {
	value, _ := Lookup(env, key)
	return value
}

// Lookup tells an empty variable from one that is not set.
func Lookup(env []string, key string) (value string, set bool) {
	for _, variable := range env {
		if k, value, _ := strings.Cut(variable, "="); k == key {
			return value, true
		}
	}
	return "", false
}

// With returns env with these variables set, in place of any of the same names.
func With(env []string, variables ...string) []string {
	keys := make([]string, len(variables))
	for i, variable := range variables {
		keys[i] = Key(variable)
	}
	return append(appendOthers(make([]string, 0, len(env)+len(variables)), env, keys), variables...)
}

// WithDefaults returns env with those of the variables that it does not set already.
func WithDefaults(env []string, variables ...string) []string {
	return slices.Concat(env, slices.DeleteFunc(slices.Clone(variables), func(variable string) bool {
		key := Key(variable)
		return slices.ContainsFunc(env, func(set string) bool { return named(set, key) })
	}))
}

// Without returns env less the variables with these names.
func Without(env []string, keys ...string) []string {
	return appendOthers(slices.Grow(env[:0:0], len(env)), env, keys)
}

func appendOthers(to, env, keys []string) []string {
	for _, variable := range env {
		if !slices.ContainsFunc(keys, func(key string) bool { return named(variable, key) }) {
			to = append(to, variable)
		}
	}
	return to
}

// named does not search the variable for its name, since each rank's environment passes here many times.
func named(variable, key string) bool {
	n := len(key)
	return (len(variable) == n || len(variable) > n && variable[n] == '=') && variable[:n] == key
}
