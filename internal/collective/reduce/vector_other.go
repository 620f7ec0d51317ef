//go:build !amd64 && !arm64

package reduce

func supported() []*kernels { return nil }
