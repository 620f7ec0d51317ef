//go:build !linux

package hook

// Dump needs Linux.
func Dump(pid, thread int) string { return "" }
