//go:build !amd64

package cache

// CanBypass reports whether CopyAround differs from copy.
func CanBypass() bool { return false }

func own(*byte, int) {}

func copyLinesAround(_, _ *byte, _ int) { panic("cache: this CPU's cannot be bypassed") }
