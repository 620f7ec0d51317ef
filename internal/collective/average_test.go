package collective

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/muster/muster/internal/collective/reduce"
)

var fractionBits = map[reduce.Type]int{reduce.Float16: 10, reduce.BFloat16: 7, reduce.Float32: 23, reduce.Float64: 52}

// extreme draws the bits of a finite element, most often at one end of its type's range.
func extreme(r *rand.Rand, t reduce.Type, kind int) uint64 {
	sign, fraction := uint64(1)<<(8*t.Size()-1), fractionBits[t]
	largest := sign - 1
	if t.Float() {
		largest -= 1 << fraction
	}
	return [...]uint64{
		largest, sign | largest, sign, r.Uint64()&sign | (largest - r.Uint64N(largest/16)),
		r.Uint64N(8), r.Uint64()&sign | r.Uint64N(largest),
	}[kind]
}

const extremeKinds = 6

// exactly decodes an element. It returns nil for an infinity or a NaN.
func exactly(t reduce.Type, element []byte) *big.Rat {
	var word [8]byte
	copy(word[:], element)
	bits, unused := binary.LittleEndian.Uint64(word[:]), 64-8*t.Size()
	switch t {
	case reduce.Float16:
		return new(big.Rat).SetFloat64(float64(reduce.FromFloat16(uint16(bits))))
	case reduce.BFloat16:
		return new(big.Rat).SetFloat64(float64(reduce.FromBFloat16(uint16(bits))))
	case reduce.Float32:
		return new(big.Rat).SetFloat64(float64(math.Float32frombits(uint32(bits))))
	case reduce.Float64:
		return new(big.Rat).SetFloat64(math.Float64frombits(bits))
	case reduce.Int8, reduce.Int16, reduce.Int32, reduce.Int64:
		return new(big.Rat).SetInt64(int64(bits) << unused >> unused)
	}
	return new(big.Rat).SetUint64(bits)
}

// extremeInputs gives each of n ranks count elements. At half of the positions, all ranks have the same kind.
func extremeInputs(r *rand.Rand, t reduce.Type, n, count int) [][]byte {
	inputs := make([][]byte, n)
	for range count {
		kind, alike := r.IntN(extremeKinds), r.IntN(2) == 0
		for rank := range inputs {
			if !alike {
				kind = r.IntN(extremeKinds)
			}
			inputs[rank] = append(inputs[rank], binary.LittleEndian.AppendUint64(nil, extreme(r, t, kind))[:t.Size()]...)
		}
	}
	return inputs
}

// checkAverages compares with exact arithmetic. A float may be off by the rounding of each addition, and must have the
// bits of plain, the sum divided, wherever that is finite.
func checkAverages(t reduce.Type, inputs [][]byte, got, plain []byte) error {
	n := big.NewRat(int64(len(inputs)), 1)
	for i := range len(inputs[0]) / t.Size() {
		at := func(data []byte) []byte { return piece(data, i, t.Size()) }
		mean, slack := new(big.Rat), new(big.Rat)
		for _, input := range inputs {
			x := exactly(t, at(input))
			mean.Add(mean, x)
			slack.Add(slack, x.Abs(x))
		}
		mean.Quo(mean, n)
		if t.Float() {
			slack.Quo(slack, big.NewRat(1<<fractionBits[t], 1))
			slack.Add(slack, new(big.Rat).Quo(exactly(t, []byte{1}), big.NewRat(2, 1))) // half the smallest float
		} else {
			mean.SetInt(new(big.Int).Quo(mean.Num(), mean.Denom()))
			slack.SetInt64(0)
		}
		x := exactly(t, at(got))
		if x == nil || x.Abs(x.Sub(x, mean)).Cmp(slack) > 0 {
			approximately, _ := mean.Float64()
			return fmt.Errorf("element %d has the bytes %x, and the mean is about %v", i, at(got), approximately)
		}
		if t.Float() && exactly(t, at(plain)) != nil && !bytes.Equal(at(got), at(plain)) {
			return fmt.Errorf("element %d has the bytes %x, and the sum divided %x", i, at(got), at(plain))
		}
	}
	return nil
}

// averageEveryWay returns the result of AllReduce, once all ranks and the other two operations have given the same.
func (w *world) averageEveryWay(t reduce.Type, inputs [][]byte, root int) []byte {
	w.t.Helper()
	results := make([][]byte, len(inputs))
	w.must(func(rank int, g *Group) error {
		all, one, src := slices.Clone(inputs[rank]), slices.Clone(inputs[rank]), slices.Clone(inputs[rank])
		size := len(src) / len(inputs)
		block, wantOne := piece(src, rank, size), inputs[rank]
		if rank == root {
			block, wantOne = make([]byte, size), all
		}
		err := errors.Join(
			g.AllReduce(w.ctx, all, t, reduce.Average), g.Reduce(w.ctx, one, t, reduce.Average, root),
			g.ReduceScatter(w.ctx, block, src, t, reduce.Average),
		)
		if err == nil && (!bytes.Equal(one, wantOne) || !bytes.Equal(block, piece(all, rank, size))) {
			err = fmt.Errorf("the operations differ on rank %d, for %d bytes of %v", rank, len(all), t)
		}
		results[rank] = all
		return err
	})
	if len(slices.CompactFunc(results, bytes.Equal)) != 1 {
		w.t.Fatalf("the ranks got different averages of %v", t)
	}
	return results[0]
}

func TestAveragesMatchExactArithmetic(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		for _, size := range []int{1, 2, 3, 4, 7} {
			w, r := newWorld(t, size, n), rand.New(rand.NewPCG(uint64(size), uint64(len(n.name))))
			hosts := w.hosts(w.endpoints[0].World().ranks)
			for typ := range reduce.Float64 + 1 {
				inputs := extremeInputs(r, typ, size, size*(1+r.IntN(30)))
				got := w.averageEveryWay(typ, inputs, r.IntN(size))
				if err := checkAverages(typ, inputs, got, serially(inputs, hosts, typ, reduce.Average)); err != nil {
					t.Fatalf("%v on %d ranks: %v", typ, size, err)
				}
				if size != 3 {
					continue
				}
				times := 1 + segment*3/4/len(got) // enough for several stretches of wide elements
				for rank := range inputs {
					inputs[rank] = bytes.Repeat(inputs[rank], times)
				}
				if !bytes.Equal(w.averageEveryWay(typ, inputs, r.IntN(size)), bytes.Repeat(got, times)) {
					t.Fatalf("%v: a long buffer has other averages than a short one", typ)
				}
			}
		}
	})
}

// One rank's large value, wherever it lies, must make all ranks take the wide sum.
func TestALoneLargeFloatIsNoticed(t *testing.T) {
	const size, count = 3, 21
	w := newWorld(t, size, mixed)
	for i := range count {
		inputs := make([][]byte, size)
		for rank := range inputs {
			value := float32(1000)
			if rank == i%size {
				value = 65000
			}
			inputs[rank] = make([]byte, 2*count)
			binary.LittleEndian.PutUint16(inputs[rank][2*i:], reduce.ToFloat16(value))
		}
		got := reduce.FromFloat16(binary.LittleEndian.Uint16(w.averageEveryWay(reduce.Float16, inputs, 0)[2*i:]))
		if got != 22336 { // the nearest float16
			t.Errorf("element %d is %v", i, got)
		}
	}
}

func TestALargeFloatInOneStretchLeavesTheOthersRight(t *testing.T) {
	const size, count = 2, segment
	w := newWorld(t, size, sharedMemory)
	half := func(value float32) []byte { return binary.LittleEndian.AppendUint16(nil, reduce.ToFloat16(value)) }
	for _, at := range []int{0, count/2 + count/7, count - 1} {
		inputs, want := [][]byte{bytes.Repeat(half(1), count), bytes.Repeat(half(2), count)}, bytes.Repeat(half(1.5), count)
		for _, data := range [][]byte{inputs[0], inputs[1], want} {
			copy(data[2*at:], half(65000))
		}
		if !bytes.Equal(w.averageEveryWay(reduce.Float16, inputs, at%size), want) {
			t.Errorf("with a large float at %d, the averages are wrong", at)
		}
	}
}

// More ranks than a test can connect, so this does the kernels' steps without links.
func TestAveragesOfManyRanks(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for typ := range reduce.Float64 + 1 {
		for _, n := range []int{255, 256, 1025} {
			inputs, oneHost := extremeInputs(r, typ, n, 16), placement{make([]string, n), maxMeshed}
			wideType, growth := typ.Wide()
			var wide [][]byte
			for rank, input := range inputs {
				wide = append(wide, make([]byte, len(input)*growth))
				reduce.Widen(typ, wide[rank], input, n)
			}
			plain := serially(inputs, oneHost, typ, reduce.Average)
			got := slices.Clone(plain)
			reduce.Narrow(typ, got, serially(wide, oneHost, wideType, reduce.Sum), n)
			if err := checkAverages(typ, inputs, got, plain); err != nil {
				t.Errorf("%v on %d ranks: %v", typ, n, err)
			}
		}
	}
}
