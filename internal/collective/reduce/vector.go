package reduce

//go:generate go run -C gen . -out ../kernels_amd64.s

// kernels are one instruction set's. Each takes n bytes, a positive multiple of vectorSize, and leaves the tail to
// plain Go. Any may be nil.
type kernels struct {
	name             string
	vectorSize       int // a power of two
	combine          [numTypes][Average]combiner
	divide, multiply [numTypes]scaler
	// carries ors together word&mask + addend, for every word of 64 bits.
	carries func(data *byte, n int, mask, addend uint64) uint64
}

type (
	combiner func(dst, a, b *byte, n int)
	scaler   func(data *byte, n int, by float64)
)

var (
	plain = kernels{name: "plain", vectorSize: 1}
	// vectors are the best that this CPU has.
	vectors = append(supported(), &plain)[0]
)

// prefix is how much of data the kernels can take.
func (k *kernels) prefix(data []byte) int { return len(data) &^ (k.vectorSize - 1) }
