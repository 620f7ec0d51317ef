//go:build !linux

package rendezvous

// HydraLaunch needs Linux.
func HydraLaunch(int) string { return "" }
