package reduce

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

var awkward = []float64{0, math.Copysign(0, -1), 1, -1, math.Inf(1), math.Inf(-1), math.NaN(), 65504, 6e-8, 1e-40, 3e38}

func encode(t Type, v float64) []byte {
	var bits uint64
	switch t {
	case Float16:
		bits = uint64(ToFloat16(float32(v)))
	case BFloat16:
		bits = uint64(ToBFloat16(float32(v)))
	case Float32:
		bits = uint64(math.Float32bits(float32(v)))
	case Float64:
		bits = math.Float64bits(v)
	default:
		bits = uint64(int64(v))
	}
	return binary.LittleEndian.AppendUint64(nil, bits)[:t.Size()]
}

func isNaN(t Type, element []byte) bool {
	switch t {
	case Float16:
		return math.IsNaN(float64(FromFloat16(elements[uint16](element)[0])))
	case BFloat16:
		return math.IsNaN(float64(FromBFloat16(elements[uint16](element)[0])))
	case Float32:
		return math.IsNaN(float64(elements[float32](element)[0]))
	}
	return t == Float64 && math.IsNaN(elements[float64](element)[0])
}

// random gives n elements at any alignment, many of them awkward.
func random(r *rand.Rand, t Type, n int) []byte {
	offset := r.IntN(32)
	data := make([]byte, offset+n*t.Size())[offset:]
	for element := range slices.Chunk(data, t.Size()) {
		if r.IntN(3) == 0 {
			copy(element, encode(t, awkward[r.IntN(len(awkward))]))
		} else {
			copy(element, binary.LittleEndian.AppendUint64(nil, r.Uint64()))
		}
	}
	return data
}

func mustEqual(t *testing.T, typ Type, op Op, got, want []byte) {
	t.Helper()
	for i := 0; i < len(want); i += typ.Size() {
		g, w := got[i:i+typ.Size()], want[i:i+typ.Size()]
		if !bytes.Equal(g, w) && (!isNaN(typ, g) || !isNaN(typ, w)) {
			t.Fatalf("%v of %v: byte %d of %d has %x, want %x", op, typ, i, len(want), g, w)
		}
	}
}

func withEachInstructionSet(t *testing.T, test func(*testing.T)) {
	defer func(best *kernels) { vectors = best }(vectors)
	for _, vectors = range append(supported(), &plain) {
		t.Run(vectors.name, test)
	}
}

func TestKernels(t *testing.T) {
	withEachInstructionSet(t, func(t *testing.T) {
		t.Run("match plain Go", matchPlainGo)
		t.Run("give known results", giveKnownResults)
		t.Run("notice a large float anywhere", noticeALargeFloat)
	})
}

func noticeALargeFloat(t *testing.T) {
	const count = 301
	for typ, large := range map[Type]float64{Float16: 6e4, BFloat16: 3e38, Float32: 3e38, Float64: 1e308} {
		small := bytes.Repeat(encode(typ, -large/100), count)
		if MayOverflow(typ, small, 2) {
			t.Errorf("two of %v are too much for %v", -large/100, typ)
		}
		for i := range count {
			data := slices.Clone(small)
			copy(data[i*typ.Size():], encode(typ, large*float64(1-i%2*2)))
			if !MayOverflow(typ, data, 2) {
				t.Fatalf("element %d of %v was missed", i, typ)
			}
		}
	}
}

func matchPlainGo(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for typ := range numTypes {
		for _, n := range []int{0, 1, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 161, 321, 5000} {
			for op := range Average {
				a, b, want := random(r, typ, n), random(r, typ, n), make([]byte, n*typ.Size())
				combinePlain(typ, op, want, a, b)
				guarded := bytes.Repeat([]byte{0xa5}, len(a)+64)
				Combine(typ, op, guarded[:len(a)], a, b)
				mustEqual(t, typ, op, guarded, want)
				if bytes.Count(guarded[len(a):], []byte{0xa5}) != 64 {
					t.Fatalf("%v of %d %v wrote past the end", op, n, typ)
				}
				inPlace := [][]byte{a, b}[r.IntN(2)]
				Combine(typ, op, inPlace, a, b)
				mustEqual(t, typ, op, inPlace, want)
			}
			for _, by := range []int{1 + r.IntN(300), 1 << r.IntN(30)} {
				got := random(r, typ, n)
				want := slices.Clone(got)
				Divide(typ, got, by)
				dividePlain(typ, want, by)
				mustEqual(t, typ, Average, got, want)
			}
		}
	}
}

func giveKnownResults(t *testing.T) {
	minusZero, nan := math.Copysign(0, -1), math.NaN()
	for typ := range numTypes {
		type row struct {
			op         Op
			a, b, want float64
		}
		rows := []row{{Sum, 6, 4, 10}, {Product, 6, 4, 24}, {Min, 6, 4, 4}, {Max, 6, 4, 6}}
		switch typ {
		case Uint8, Uint16, Uint32, Uint64: // -1 is the largest
			rows = append(rows, row{Max, -1, 4, -1}, row{Sum, -1, 4, 3})
		case Int8, Int16, Int32, Int64:
			rows = append(rows, row{Max, -1, 4, 4})
		default:
			rows = append(rows, row{Min, 0, minusZero, minusZero}, row{Max, minusZero, 0, 0}, row{Average, -7, 4, -1.5},
				row{Min, nan, 1, nan}, row{Max, 1, nan, nan})
		}
		for _, r := range rows {
			fill := func(v float64) []byte { return bytes.Repeat(encode(typ, v), 65) }
			got := fill(r.a)
			Combine(typ, r.op, got, got, fill(r.b))
			if r.op == Average {
				Divide(typ, got, 2)
			}
			mustEqual(t, typ, r.op, got, fill(r.want))
		}
	}
}

func TestHalvesRoundToNearestEven(t *testing.T) {
	for _, format := range []struct {
		widen         func(uint16) float32
		narrow        func(float32) uint16
		one, infinity uint16
	}{{FromFloat16, ToFloat16, 0x3c00, 0x7c00}, {FromBFloat16, ToBFloat16, 0x3f80, 0x7f80}} {
		if format.widen(format.one) != 1 || format.narrow(math.MaxFloat32) != format.infinity {
			t.Fatal("one or infinity is misplaced")
		}
		for h := range format.infinity - 1 {
			low, high := format.widen(h), format.widen(h+1)
			middle := low + (high-low)/2
			got := [...]uint16{
				format.narrow(low), format.narrow(-low), format.narrow(math.Nextafter32(middle, low)),
				format.narrow(middle), format.narrow(math.Nextafter32(middle, high)),
			}
			if want := [...]uint16{h, h | 0x8000, h, h + h&1, h + 1}; got != want {
				t.Fatalf("around %#x: got %x, want %x", h, got, want)
			}
		}
	}
}

// BenchmarkSum adds one frame to another, both in the cache.
func BenchmarkSum(b *testing.B) {
	defer func(best *kernels) { vectors = best }(vectors)
	x, y := make([]byte, 128<<10), make([]byte, 128<<10)
	for _, typ := range []Type{Float32, Float16, BFloat16} {
		for _, vectors = range append(supported(), &plain) {
			b.Run(typ.String()+"/"+vectors.name, func(b *testing.B) {
				b.SetBytes(int64(len(x)))
				for b.Loop() {
					Combine(typ, Sum, x, x, y)
				}
			})
		}
	}
}
