package cache

import "golang.org/x/sys/cpu"

// CanBypass reports whether CopyAround differs from copy.
func CanBypass() bool { return cpu.X86.HasAVX }

//go:noescape
func own(data *byte, n int)

// copyLinesAround copies n bytes, a positive number of whole lines, to the start of a line.
//
//go:noescape
func copyLinesAround(dst, src *byte, n int)
