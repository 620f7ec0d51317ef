#include "go_asm.h"
#include "textflag.h"

// func own(data *byte, n int)
TEXT ·own(SB), NOSPLIT, $0-16
	MOVQ data+0(FP), AX
	MOVQ n+8(FP), CX

line:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	ADDQ $64, AX
	SUBQ $64, CX
	JG   line
	RET

// func copyLinesAround(dst, src *byte, n int)
TEXT ·copyLinesAround(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

line:
	PREFETCHT1 8192(SI) // the CPU's own reading ahead stops at the end of a page

	VMOVDQU  (SI), Y0
	VMOVDQU  32(SI), Y1
	VMOVNTDQ Y0, (DI)
	VMOVNTDQ Y1, 32(DI)
	ADDQ     $64, SI
	ADDQ     $64, DI
	SUBQ     $64, CX
	JG       line
	SFENCE // or a later store, such as the one that publishes a frame, could overtake these
	VZEROUPPER
	RET

// func copyLinesAhead(dst, src *byte, n int)
TEXT ·copyLinesAhead(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

line:
	PREFETCHT1 const_lookAhead(SI)
	VMOVDQU64  (SI), Z0
	VMOVDQU64  Z0, (DI)
	ADDQ       $64, SI
	ADDQ       $64, DI
	SUBQ       $64, CX
	JG         line
	VZEROUPPER
	RET

// func copyString(dst, src *byte, n int)
TEXT ·copyString(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	REP; MOVSB
	RET
