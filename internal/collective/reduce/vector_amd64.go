package reduce

import "golang.org/x/sys/cpu"

// supported lists the best first.
func supported() (sets []*kernels) {
	// VBMI2 came with Ice Lake and Zen 4. Earlier CPUs with AVX-512 lower their clock for it, and so slow the program.
	if x := &cpu.X86; x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL && x.HasAVX512VBMI2 {
		sets = append(sets, &avx512)
	}
	// F16C, which x/sys does not report, is older than AVX2 and FMA and comes with them in x86-64-v3.
	if cpu.X86.HasAVX2 && cpu.X86.HasFMA {
		sets = append(sets, &avx2)
	}
	return sets
}
