package reduce

// Go itself needs NEON.
func supported() []*kernels { return []*kernels{&neon} }
