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
	return append(Without(env, keys...), variables...)
}

// WithDefaults returns env with those of the variables that it does not set already.
func WithDefaults(env []string, variables ...string) []string {
	return append(slices.Clip(env), slices.DeleteFunc(slices.Clone(variables), func(variable string) bool {
		return slices.ContainsFunc(env, func(set string) bool { return Key(set) == Key(variable) })
	})...)
}

// Without returns env less the variables with these names.
func Without(env []string, keys ...string) []string {
	return slices.DeleteFunc(slices.Clone(env), func(variable string) bool { return slices.Contains(keys, Key(variable)) })
}
