package reduce

import (
	"math"
	"math/bits"
)

// This file lets an average be taken where the sum does not fit the type: elements are widened, the wide elements are
// summed, and Narrow turns those sums into averages. n is always the number of ranks, which is less than 2^30.

// Float reports whether t is a floating-point type.
func (t Type) Float() bool { return t >= Float16 }

// Wide returns the type in which t's elements are summed without overflow, and how many bytes each byte becomes.
func (t Type) Wide() (wide Type, growth int) {
	switch {
	case t.Float():
		return Float64, 8 / t.Size()
	case t.Size() == 8:
		return Int64, 2 // the upper and lower halves are summed apart
	}
	return Int64, 8 / t.Size()
}

// MayOverflow reports whether any float in data is so large that a sum of n like it might not be finite.
func MayOverflow(t Type, data []byte, n int) bool {
	width, fraction := 8*t.Size(), [...]int{Float16: 10, BFloat16: 7, Float32: 23, Float64: 52}[t]
	// Each doubling of n takes one from the exponent. So does rounding, which at worst doubles what is added, within a
	// machine and again among machines. The largest exponent itself stands for infinity.
	margin := uint64(min(bits.Len(uint(n-1))+3, 30)) << fraction
	// Adding the margin to an exponent within it of the largest carries into the sign bit. One addition does that for
	// all the elements in a word.
	var signs, margins uint64
	for shift := 0; shift < 64; shift += width {
		signs |= 1 << (shift + width - 1)
		margins |= margin << shift
	}
	var carries uint64
	for vectors.carries != nil && len(data) >= vectors.vectorSize {
		const atOnce = 1 << 20 // assembly cannot be preempted
		done := min(vectors.prefix(data), atOnce)
		carries |= vectors.carries(&data[0], done, ^signs, margins)
		data = data[done:]
	}
	const step = 32
	var tail [step]byte
	whole := len(data) - len(data)%step
	copy(tail[:], data[whole:])
	for _, part := range [...][]byte{data[:whole], tail[:]} {
		for w := elements[uint64](part); len(w) >= 4; w = w[4:] {
			carries |= (w[0]&^signs + margins) | (w[1]&^signs + margins) | (w[2]&^signs + margins) | (w[3]&^signs + margins)
		}
	}
	return carries&signs != 0
}

// Widen fills wide with data's elements, in the form that t.Wide describes.
func Widen(t Type, wide, data []byte, n int) { converters[t].widen(wide, data, n) }

// Narrow sets data to the averages of the sums in wide. Integers round towards zero. For floats, data must hold the
// averages from Combine and Divide, and only those that are not finite are replaced: an element's result then does not
// depend on whether others overflowed, and tiny values lose nothing.
func Narrow(t Type, data, wide []byte, n int) { converters[t].narrow(data, wide, n) }

type converter struct{ widen, narrow func(dst, src []byte, n int) }

var converters = [numTypes]converter{
	Uint8: shortIntegers[uint8](), Int8: shortIntegers[int8](),
	Uint16: shortIntegers[uint16](), Int16: shortIntegers[int16](),
	Uint32: shortIntegers[uint32](), Int32: shortIntegers[int32](),
	Uint64: longIntegers[uint64](), Int64: longIntegers[int64](),
	Float16: halves(FromFloat16, ToFloat16), BFloat16: halves(FromBFloat16, ToBFloat16),
	Float32: floats(func(x float32) float64 { return float64(x) }, func(x float64) float32 { return float32(x) }),
	Float64: floats(func(x float64) float64 { return x }, func(x float64) float64 { return x }),
}

func shortIntegers[T number]() converter {
	return converter{
		widen: func(wide, data []byte, _ int) {
			terms := elements[int64](wide)
			for i, x := range elements[T](data) {
				terms[i] = int64(x)
			}
		},
		narrow: func(data, wide []byte, n int) {
			averages := elements[T](data)
			for i, sum := range elements[int64](wide) {
				averages[i] = T(sum / int64(n))
			}
		},
	}
}

func longIntegers[T int64 | uint64]() converter {
	return converter{
		widen: func(wide, data []byte, _ int) {
			terms := elements[int64](wide)
			for i, x := range elements[T](data) {
				terms[2*i], terms[2*i+1] = int64(x>>32), int64(uint32(x))
			}
		},
		narrow: func(data, wide []byte, ranks int) {
			averages, sums, n := elements[T](data), elements[int64](wide), int64(ranks)
			for i := range averages {
				// Long division in base 2^32. The digits of a negative sum are both made negative, or zero.
				high, low := sums[2*i]+sums[2*i+1]>>32, int64(uint32(sums[2*i+1]))
				if high < 0 {
					high, low = high+1, low-1<<32
				}
				averages[i] = T(high/n)<<32 + T((high%n<<32+low)/n)
			}
		},
	}
}

func halves(from func(uint16) float32, to func(float32) uint16) converter {
	return floats(func(h uint16) float64 { return float64(from(h)) }, func(x float64) uint16 { return to(float32(x)) })
}

// floats scales elements down by a power of two above n, since float64 has no wider type.
func floats[T number](from func(T) float64, to func(float64) T) converter {
	scale := func(n int) float64 { return math.Ldexp(1, -bits.Len(uint(n))) }
	return converter{
		widen: func(wide, data []byte, n int) {
			terms, factor := elements[float64](wide), scale(n)
			for i, x := range elements[T](data) {
				terms[i] = from(x) * factor
			}
		},
		narrow: func(data, wide []byte, n int) {
			averages, divisor := elements[T](data), float64(n)*scale(n)
			for i, sum := range elements[float64](wide) {
				if x := from(averages[i]); math.IsInf(x, 0) || math.IsNaN(x) {
					averages[i] = to(sum / divisor)
				}
			}
		},
	}
}
