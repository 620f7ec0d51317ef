package main

import (
	"fmt"
	"slices"
	"strings"
)

// neon is arm64's Advanced SIMD. avo does not know it, and Go's assembler lacks most of its arithmetic, so this writes
// text, and encodes those instructions itself.
//
// A loop takes four registers of each operand, since Neoverse cores have up to four vector units. V0 to V3 hold the
// first operand and the result, V4 to V7 the second, V16 to V19 what is being computed, and V28 to V31 constants.
type neon struct{ strings.Builder }

func (*neon) name() string    { return "neon" }
func (*neon) vectorSize() int { return 64 }

func (s *neon) line(format string, args ...any) { fmt.Fprintf(s, "\t"+format+"\n", args...) }

// An opcode is an instruction on vectors, with zeros for its registers.
type opcode struct {
	bits uint32
	text string // in Arm's syntax, with a verb for each register
}

// word emits an instruction, given its destination and then its sources.
func (s *neon) word(op opcode, registers ...any) {
	bits := op.bits
	for i, register := range registers {
		bits |= uint32(register.(int)) << [...]int{0, 5, 16}[i]
	}
	s.line("WORD $%#08x // "+op.text, append([]any{bits}, registers...)...)
}

// sameLanes is an instruction whose three registers have lanes of 2^size bytes. Floats have one bit for their size.
func sameLanes(mnemonic string, size int) opcode {
	bits := map[string]uint32{
		"add": 0x4e208400, "mul": 0x4e209c00, "smin": 0x4e206c00, "smax": 0x4e206400, "umin": 0x6e206c00, "umax": 0x6e206400,
		"cmgt": 0x4e203400, "cmhi": 0x6e203400, "fcmeq": 0x4e20e400,
		"fadd": 0x4e20d400, "fmul": 0x6e20dc00, "fmin": 0x4ea0f400, "fmax": 0x4e20f400, "fdiv": 0x6e20fc00,
	}[mnemonic]
	register := "v%d." + [...]string{"16b", "8h", "4s", "2d"}[size]
	if mnemonic[0] == 'f' {
		size -= 2
	}
	return opcode{bits | uint32(size)<<22, mnemonic + " " + register + ", " + register + ", " + register}
}

// These convert between float32 and the lower or upper half of a register of 16-bit floats.
var (
	fromFloat16  = [2]opcode{{0x0e217800, "fcvtl v%d.4s, v%d.4h"}, {0x4e217800, "fcvtl2 v%d.4s, v%d.8h"}}
	toFloat16    = [2]opcode{{0x0e216800, "fcvtn v%d.4h, v%d.4s"}, {0x4e216800, "fcvtn2 v%d.8h, v%d.4s"}}
	fromBFloat16 = [2]opcode{{0x2e613800, "shll v%d.4s, v%d.4h, #16"}, {0x6e613800, "shll2 v%d.4s, v%d.8h, #16"}}
)

const one, belowHalf, quietNaN, factor = 28, 29, 30, 31

// floats emits a = a op b. Unless b is the factor, which is ready for use, both hold elements.
func (s *neon) floats(element, mnemonic string, a, b int) {
	switch element {
	case "Float32":
		s.word(sameLanes(mnemonic, 2), a, a, b)
		return
	case "Float64":
		s.word(sameLanes(mnemonic, 3), a, a, b)
		return
	}
	widen := fromFloat16
	if element == "BFloat16" {
		widen = fromBFloat16
	}
	for half := range 2 {
		x, y := 16+half, factor
		s.word(widen[half], x, a)
		if b != factor {
			y = 18 + half
			s.word(widen[half], y, b)
		}
		s.word(sameLanes(mnemonic, 2), x, x, y)
	}
	if element == "Float16" {
		s.word(toFloat16[0], a, 16)
		s.word(toFloat16[1], a, 17)
		return
	}
	for _, x := range []int{16, 17} {
		const number, odd = 18, 19
		s.word(sameLanes("fcmeq", 2), number, x, x)
		s.line("VUSHR $16, V%d.S4, V%d.S4", x, odd)
		s.line("VAND V%d.B16, V%d.B16, V%[2]d.B16", one, odd)
		s.line("VADD V%d.S4, V%d.S4, V%[2]d.S4", belowHalf, x)
		s.line("VADD V%d.S4, V%d.S4, V%[2]d.S4", odd, x)
		s.line("VBIF V%d.B16, V%d.B16, V%d.B16", number, quietNaN, x)
	}
	s.line("VUZP2 V17.H8, V16.H8, V%d.H8", a)
}

// integers emits a = a op b.
func (s *neon) integers(element string, op, a, b int) {
	size, signed := slices.Index(typeNames[:], element)/2, element[0] == 'I'
	mnemonics, greater := [...]string{"add", "mul", "umin", "umax"}, "cmhi"
	if signed {
		mnemonics, greater = [...]string{"add", "mul", "smin", "smax"}, "cmgt"
	}
	if size < 3 || opNames[op] == "Sum" {
		s.word(sameLanes(mnemonics[op], size), a, a, b)
		return
	}
	s.word(sameLanes(greater, size), 16, a, b)
	s.line("%s V16.B16, V%d.B16, V%d.B16", map[string]string{"Min": "VBIT", "Max": "VBIF"}[opNames[op]], b, a)
}

func (s *neon) begin(name string, argumentBytes int, element string) {
	fmt.Fprintf(s, "\nTEXT ·%s(SB), NOSPLIT, $0-%d\n", name, argumentBytes)
	if element == "BFloat16" {
		for _, constant := range [][2]int{{one, 1}, {belowHalf, 0x7fff}, {quietNaN, 0x7fc00000}} {
			s.line("MOVD $%#x, R4", constant[1])
			s.line("VDUP R4, V%d.S4", constant[0])
		}
	}
}

const first, second = "[V0.B16, V1.B16, V2.B16, V3.B16]", "[V4.B16, V5.B16, V6.B16, V7.B16]"

// loop emits body for each vectorSize of the bytes that R3 counts.
func (s *neon) loop(body func()) {
	s.WriteString("\nloop:\n")
	body()
	s.line("SUBS $%d, R3", s.vectorSize())
	s.line("BGT loop")
}

func (s *neon) combiner(name, element, opName string) bool {
	op, float := slices.Index(opNames[:], opName), strings.Contains(element, "Float")
	if !float && strings.HasSuffix(element, "64") && opName == "Product" {
		return false
	}
	s.begin(name, 32, element)
	s.line("MOVD dst+0(FP), R0\n\tMOVD a+8(FP), R1\n\tMOVD b+16(FP), R2\n\tMOVD n+24(FP), R3")
	s.loop(func() {
		s.line("VLD1.P 64(R1), %s", first)
		s.line("VLD1.P 64(R2), %s", second)
		for a := range 4 {
			if float { // fmin and fmax treat NaNs and zeros as Go does
				s.floats(element, [...]string{"fadd", "fmul", "fmin", "fmax"}[op], a, 4+a)
			} else {
				s.integers(element, op, a, 4+a)
			}
		}
		s.line("VST1.P %s, 64(R0)", first)
	})
	s.line("RET")
	return true
}

func (s *neon) scaler(name, element string, divide bool) {
	mnemonic := "fmul"
	if divide {
		mnemonic = "fdiv"
	}
	s.begin(name, 24, element)
	s.line("MOVD data+0(FP), R0\n\tMOVD n+8(FP), R3\n\tFMOVD by+16(FP), F0")
	if element == "Float64" {
		s.line("VDUP V0.D[0], V%d.D2", factor)
	} else {
		s.line("FCVTDS F0, F0\n\tVDUP V0.S[0], V%d.S4", factor)
	}
	s.loop(func() {
		s.line("VLD1 (R0), %s", first)
		for a := range 4 {
			s.floats(element, mnemonic, a, factor)
		}
		s.line("VST1.P %s, 64(R0)", first)
	})
	s.line("RET")
}

func (s *neon) carries(name string) {
	s.begin(name, 40, "")
	s.line("MOVD data+0(FP), R0\n\tMOVD n+8(FP), R3\n\tMOVD mask+16(FP), R1\n\tMOVD addend+24(FP), R2")
	s.line("VDUP R1, V28.D2\n\tVDUP R2, V29.D2\n\tVMOVI $0, V16.B16")
	s.loop(func() {
		s.line("VLD1.P 64(R0), %s", first)
		for a := range 4 {
			s.line("VAND V28.B16, V%d.B16, V%[1]d.B16", a)
			s.line("VADD V29.D2, V%d.D2, V%[1]d.D2", a)
		}
		for _, pair := range [][2]int{{1, 0}, {3, 2}, {2, 0}, {0, 16}} {
			s.line("VORR V%d.B16, V%d.B16, V%[2]d.B16", pair[0], pair[1])
		}
	})
	s.line("VMOV V16.D[0], R0\n\tVMOV V16.D[1], R1\n\tORR R1, R0\n\tMOVD R0, ret+32(FP)\n\tRET")
}
