//go:build !linux

package pmix

import "io"

func acknowledge(io.Reader) {}
