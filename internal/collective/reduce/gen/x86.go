package main

import (
	"fmt"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	. "github.com/mmcloughlin/avo/reg"
)

// x86 is AVX2, or AVX-512 if it is wide.
type x86 struct{ wide bool }

func writeX86() { Generate() }

// either returns what suits this width.
func either[T any](s x86, avx2, avx512 T) T {
	if s.wide {
		return avx512
	}
	return avx2
}

func (s x86) name() string       { return either(s, "avx2", "avx512") }
func (s x86) vectorSize() int    { return either(s, 32, 64) }
func (s x86) vector() VecVirtual { return either(s, YMM, ZMM)() }
func (s x86) and(b, a, dst Op)   { either(s, VPAND, variadic(VPANDD))(b, a, dst) }
func (s x86) or(b, a, dst Op)    { either(s, VPOR, variadic(VPORD))(b, a, dst) }

// An instruction computes dst = a op b, with its operands in the assembler's order.
type instruction = func(b, a, dst Op)

func variadic(f func(...Op)) instruction { return func(b, a, dst Op) { f(b, a, dst) } }

// A layout moves elements between memory and the registers in which they are computed.
type layout struct {
	bytes int // of memory per register
	load  func(Mem) VecVirtual
	store func(VecVirtual, Mem)
}

type elementType struct {
	layout func() layout  // emits what the loop needs set up
	ops    [4]instruction // in the order of opNames; nil where there is none
	divide instruction
}

func (s x86) elementType(name string) elementType {
	type ops = [4]instruction
	v := variadic
	v512 := func(f func(...Op)) instruction { return either(s, nil, v(f)) }
	single := ops{v(VADDPS), v(VMULPS), s.minimum(v(VMINPS)), s.maximum(v(VMAXPS), VCMPPS, VPMOVM2D)}
	double := ops{v(VADDPD), v(VMULPD), s.minimum(v(VMINPD)), s.maximum(v(VMAXPD), VCMPPD, VPMOVM2Q)}
	return map[string]elementType{
		"Uint8":    {s.native, ops{v(VPADDB), nil, v(VPMINUB), v(VPMAXUB)}, nil},
		"Int8":     {s.native, ops{v(VPADDB), nil, v(VPMINSB), v(VPMAXSB)}, nil},
		"Uint16":   {s.native, ops{v(VPADDW), v(VPMULLW), v(VPMINUW), v(VPMAXUW)}, nil},
		"Int16":    {s.native, ops{v(VPADDW), v(VPMULLW), v(VPMINSW), v(VPMAXSW)}, nil},
		"Uint32":   {s.native, ops{v(VPADDD), v(VPMULLD), v(VPMINUD), v(VPMAXUD)}, nil},
		"Int32":    {s.native, ops{v(VPADDD), v(VPMULLD), v(VPMINSD), v(VPMAXSD)}, nil},
		"Uint64":   {s.native, ops{v(VPADDQ), v512(VPMULLQ), v512(VPMINUQ), v512(VPMAXUQ)}, nil},
		"Int64":    {s.native, ops{v(VPADDQ), v512(VPMULLQ), v512(VPMINSQ), v512(VPMAXSQ)}, nil},
		"Float16":  {s.float16, single, v(VDIVPS)},
		"BFloat16": {s.bfloat16, single, v(VDIVPS)},
		"Float32":  {s.native, single, v(VDIVPS)},
		"Float64":  {s.native, double, v(VDIVPD)},
	}[name]
}

const unordered = 3 // the comparison that finds NaNs

// x86's min and max return their second operand for NaNs and for zeros of either sign. Taking both orders and
// merging the bits gives Go's answers.
func (s x86) minimum(min instruction) instruction {
	return func(b, a, dst Op) {
		swapped := s.vector()
		min(a, b, swapped)
		min(b, a, dst)
		s.or(swapped, dst, dst)
	}
}

func (s x86) maximum(max instruction, compare func(...Op), spread func(mask, dst Op)) instruction {
	return func(b, a, dst Op) {
		swapped, nan := s.vector(), s.vector()
		if s.wide {
			mask := K()
			compare(U8(unordered), b, a, mask)
			spread(mask, nan)
		} else {
			compare(U8(unordered), b, a, nan)
		}
		max(a, b, swapped)
		max(b, a, dst)
		s.and(swapped, dst, dst)
		s.or(nan, dst, dst)
	}
}

func (s x86) loadWith(move func(...Op)) func(Mem) VecVirtual {
	return func(m Mem) VecVirtual {
		y := s.vector()
		move(m, y)
		return y
	}
}

func (s x86) native() layout {
	return layout{s.vectorSize(), s.loadWith(VMOVUPS), func(y VecVirtual, m Mem) { VMOVUPS(y, m) }}
}

func (s x86) float16() layout {
	const nearestEven = 0
	return layout{s.vectorSize() / 2, s.loadWith(VCVTPH2PS), func(y VecVirtual, m Mem) { VCVTPS2PH(U8(nearestEven), y, m) }}
}

// bfloat16 rounds by hand, since AVX-512's own conversion flushes subnormals to zero.
func (s x86) bfloat16() layout {
	one, belowHalf, quietNaN := s.broadcast(1), s.broadcast(0x7fff), s.broadcast(0x7fc0)
	load := func(m Mem) VecVirtual {
		y := s.loadWith(VPMOVZXWD)(m)
		VPSLLD(U8(16), y, y)
		return y
	}
	store := func(y VecVirtual, m Mem) {
		nan, odd := either[Op](s, YMM(), K()), s.vector()
		VCMPPS(U8(unordered), y, y, nan)
		VPSRLD(U8(16), y, odd)
		s.and(one, odd, odd)
		VPADDD(belowHalf, y, y)
		VPADDD(odd, y, y)
		VPSRLD(U8(16), y, y)
		if s.wide {
			VMOVDQA32(quietNaN, nan, y)
			VPMOVDW(y, m)
			return
		}
		high := XMM()
		VBLENDVPS(nan, quietNaN, y, y)
		VEXTRACTI128(U8(1), y, high)
		VPACKUSDW(high, y.AsX(), high)
		VMOVUPS(high, m)
	}
	return layout{s.vectorSize() / 2, load, store}
}

func (s x86) broadcast(value uint32) VecVirtual {
	r, y := GP32(), s.vector()
	MOVL(U32(value), r)
	VMOVD(r, y.AsX())
	VPBROADCASTD(y.AsX(), y)
	return y
}

// lookAhead is how far ahead a loop asks for its inputs. The CPU's own reading ahead stops at the end of each page, and
// keeps too few of another core's lines on their way. Nothing is asked for beyond the end, which may be that core's.
const lookAhead = 3 << 10

// loop emits body for each register's worth of n bytes, four at a time while they last.
func loop(step int, inputs []Register, body func(at func(base Register) Mem)) {
	n, i, next := Load(Param("n"), GP64()), GP64(), GP64()
	XORQ(i, i)
	for _, unroll := range []int{4, 1} {
		top, end := fmt.Sprintf("by%d", unroll), fmt.Sprintf("after%d", unroll)
		Label(top)
		LEAQ(Mem{Base: i, Disp: unroll * step}, next)
		CMPQ(next, n)
		JA(LabelRef(end))
		if unroll > 1 && inputs != nil {
			ahead := GP64()
			LEAQ(Mem{Base: next, Disp: lookAhead}, ahead)
			CMPQ(ahead, n)
			JA(LabelRef("fetched"))
			for _, input := range inputs {
				for line := 0; line < unroll*step; line += 64 {
					PREFETCHT1(Mem{Base: input, Index: i, Scale: 1, Disp: lookAhead + line})
				}
			}
			Label("fetched")
		}
		for k := range unroll {
			body(func(base Register) Mem { return Mem{Base: base, Index: i, Scale: 1, Disp: k * step} })
		}
		MOVQ(next, i)
		JMP(LabelRef(top))
		Label(end)
	}
}

func leave() {
	VZEROUPPER()
	RET()
}

func (s x86) combiner(name, element, opName string) bool {
	t := s.elementType(element)
	op := t.ops[slices.Index(opNames[:], opName)]
	if op == nil {
		return false
	}
	TEXT(name, NOSPLIT, "func"+combinerSignature)
	dst, a, b := Load(Param("dst"), GP64()), Load(Param("a"), GP64()), Load(Param("b"), GP64())
	l := t.layout()
	loop(l.bytes, []Register{a, b}, func(at func(Register) Mem) {
		x, y := l.load(at(a)), l.load(at(b))
		op(y, x, x)
		l.store(x, at(dst))
	})
	leave()
	return true
}

func (s x86) scaler(name, element string, divide bool) {
	TEXT(name, NOSPLIT, "func"+scalerSignature)
	t := s.elementType(element)
	op := t.ops[slices.Index(opNames[:], "Product")]
	if divide {
		op = t.divide
	}
	data, scalar, by := Load(Param("data"), GP64()), Load(Param("by"), XMM()), s.vector()
	if element == "Float64" {
		VBROADCASTSD(scalar, by)
	} else {
		VCVTSD2SS(scalar, scalar, scalar)
		VBROADCASTSS(scalar, by)
	}
	l := t.layout()
	loop(l.bytes, nil, func(at func(Register) Mem) {
		x := l.load(at(data))
		op(by, x, x)
		l.store(x, at(data))
	})
	leave()
}

func (s x86) carries(name string) {
	TEXT(name, NOSPLIT, "func"+carriesSignature)
	everywhere := func(word Register) VecVirtual {
		y := s.vector()
		VMOVQ(word, y.AsX())
		VPBROADCASTQ(y.AsX(), y)
		return y
	}
	data, all := Load(Param("data"), GP64()), s.broadcast(0)
	mask, addend := everywhere(Load(Param("mask"), GP64())), everywhere(Load(Param("addend"), GP64()))
	loop(s.vectorSize(), []Register{data}, func(at func(Register) Mem) {
		x := s.vector()
		s.and(at(data), mask, x)
		VPADDQ(addend, x, x)
		s.or(x, all, all)
	})
	words, result := AllocLocal(s.vectorSize()), GP64()
	VMOVUPS(all, words)
	MOVQ(words, result)
	for i := 8; i < s.vectorSize(); i += 8 {
		ORQ(words.Offset(i), result)
	}
	Store(result, ReturnIndex(0))
	leave()
}
