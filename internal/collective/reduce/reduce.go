// Package reduce holds the typed kernels behind the reductions: AVX-512, AVX2 or NEON, or else plain Go.
//
// All give the same bits, except that a NaN may come out as another NaN. Min and Max behave as Go's min and max do:
// a NaN wins, and -0 is less than +0. Integers wrap. The 16-bit floats are computed in float32 and rounded to nearest
// even after each step. Buffers need no alignment.
package reduce

import "fmt"

// Type is the type of a buffer's elements.
type Type uint8

// The values travel between ranks and through the C ABI, so new ones go at the end.
const (
	Uint8 Type = iota
	Int8
	Uint16
	Int16
	Uint32
	Int32
	Uint64
	Int64
	Float16
	BFloat16
	Float32
	Float64
	numTypes
)

var types = [numTypes]struct {
	name string
	size int
}{
	Uint8: {"uint8", 1}, Int8: {"int8", 1}, Uint16: {"uint16", 2}, Int16: {"int16", 2},
	Uint32: {"uint32", 4}, Int32: {"int32", 4}, Uint64: {"uint64", 8}, Int64: {"int64", 8},
	Float16: {"float16", 2}, BFloat16: {"bfloat16", 2}, Float32: {"float32", 4}, Float64: {"float64", 8},
}

// Valid reports whether t is one of the types above.
func (t Type) Valid() bool { return t < numTypes }

// Size is the size of one element in bytes, a power of two.
func (t Type) Size() int { return types[t].size }

func (t Type) String() string {
	if !t.Valid() {
		return fmt.Sprintf("type(%d)", t)
	}
	return types[t].name
}

// Op is a way to combine elements.
type Op uint8

// The values travel as those of Type do.
const (
	Sum Op = iota
	Product
	Min
	Max
	Average // a Sum, then Divide; average.go has the way round an overflow
)

// Valid reports whether op is one of the operations above.
func (op Op) Valid() bool { return op <= Average }

func (op Op) String() string {
	if !op.Valid() {
		return fmt.Sprintf("op(%d)", op)
	}
	return [...]string{"sum", "product", "min", "max", "average"}[op]
}

// Combine sets dst[i] to a[i] op b[i]. The three have one length, and dst may be a or b. Assembly cannot be
// preempted, so callers pass pieces of bounded size.
func Combine(t Type, op Op, dst, a, b []byte) {
	if op == Average {
		op = Sum
	}
	a, b = a[:len(dst)], b[:len(dst)]
	done := 0
	if kernel, n := vectors.combine[t][op], vectors.prefix(dst); kernel != nil && n > 0 {
		kernel(&dst[0], &a[0], &b[0], n)
		done = n
	}
	if done < len(dst) {
		combinePlain(t, op, dst[done:], a[done:], b[done:])
	}
}

// Divide divides every element, which must be a float, by n.
func Divide(t Type, data []byte, n int) {
	kernel, by, done := vectors.divide[t], float64(n), 0
	if n&(n-1) == 0 { // the reciprocal is exact, so the product has the quotient's bits, and is quicker
		kernel, by = vectors.multiply[t], 1/by
	}
	if prefix := vectors.prefix(data); kernel != nil && prefix > 0 {
		kernel(&data[0], prefix, by)
		done = prefix
	}
	if done < len(data) {
		dividePlain(t, data[done:], n)
	}
}
