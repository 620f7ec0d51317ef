//go:build !linux

package engine

// hydraLaunch needs Linux.
func hydraLaunch(int) string { return "" }
