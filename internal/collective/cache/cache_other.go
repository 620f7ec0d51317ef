//go:build !amd64

package cache

// CanBypass reports whether CopyAround differs from copy.
func CanBypass() bool { return false }

func own(*byte, int) {}

func copyLinesAround(_, _ *byte, _ int) { panic("cache: this CPU's cannot be bypassed") }

func canReadAhead() bool { return false }

func copyLinesAhead(_, _ *byte, _ int) { panic("cache: this CPU cannot read ahead") }

func hasFastStrings() bool { return false }

func copyString(_, _ *byte, _ int) { panic("cache: this CPU has no string instruction") }
