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

// The gain needs a whole line in one register. CPUs before VBMI2 lower their clock for that.
func canReadAhead() bool { return cpu.X86.HasAVX512VBMI2 }

// copyLinesAhead copies n bytes, a positive multiple of Line, and asks for lookAhead more.
//
//go:noescape
func copyLinesAhead(dst, src *byte, n int)

// VBMI2 leaves out Zen 3, which is reported to be many times slower at it for some alignments.
func hasFastStrings() bool { return cpu.X86.HasERMS && cpu.X86.HasAVX512VBMI2 }

//go:noescape
func copyString(dst, src *byte, n int)
