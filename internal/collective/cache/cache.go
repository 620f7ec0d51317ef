// Package cache tells the CPU what is about to happen to memory that two cores share. Nothing here changes a result.
package cache

import "unsafe"

// Line is the unit in which memory moves between cores.
const Line = 64

// Own starts taking data's lines from the cores that have read them, so that a later write need not wait for that.
func Own(data []byte) { own(unsafe.SliceData(data), len(data)) }

// Copy is copy for buffers that do not overlap. It uses the CPU's string instruction, which replaces whole lines without
// first fetching them from the core that has read them. Go's copy does that only on Intel. Callers pass pieces of
// bounded size.
func Copy(dst, src []byte) {
	const worthwhile = 2 << 10
	if n := min(len(dst), len(src)); n >= worthwhile && hasFastStrings() {
		copyString(&dst[0], &src[0], n)
	} else {
		copy(dst, src)
	}
}

// CopyAround is copy for buffers that do not overlap. Where CanBypass, it writes to main memory, without first reading
// dst into the cache. Assembly cannot be preempted, so callers pass pieces of bounded size.
func CopyAround(dst, src []byte) {
	n := min(len(dst), len(src))
	head := int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst))) % Line)
	if !CanBypass() || n < head+Line {
		copy(dst, src)
		return
	}
	tail := head + (n-head)&^(Line-1)
	copy(dst[:head], src)
	copyLinesAround(&dst[head], &src[head], tail-head)
	copy(dst[tail:], src[tail:])
}

// CopyIn is copy from a buffer that another core has written, and that does not overlap dst. It asks for src's lines
// further ahead than the CPU would. Callers pass pieces of bounded size.
func CopyIn(dst, src []byte) {
	const worthwhile = 16 << 10
	done := 0
	if n := min(len(dst), len(src)); n >= worthwhile && canReadAhead() {
		done = n&^(Line-1) - lookAhead // what lies beyond the end may be the other core's to write
		copyLinesAhead(&dst[0], &src[0], done)
	}
	copy(dst[done:], src[done:])
}

const lookAhead = 4096
