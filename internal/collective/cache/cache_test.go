package cache

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestCopyAroundIsCopyAtAnyAlignmentAndLength(t *testing.T) {
	source := make([]byte, 6*Line)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	for offset := range Line {
		for n := range 4 * Line {
			got, want := make([]byte, len(source)), make([]byte, len(source))
			room, src := n+offset%3, source[n%7:][:n+offset%2]
			CopyAround(got[offset:][:room], src)
			copy(want[offset:][:room], src)
			Own(got[offset:][:n])
			if !bytes.Equal(got, want) {
				t.Fatalf("%d bytes were copied wrongly into %d at offset %d", len(src), room, offset)
			}
		}
	}
}

func TestCopyAndCopyInAreCopy(t *testing.T) {
	t.Run("Copy", func(t *testing.T) { compareWithCopy(t, Copy) })
	t.Run("CopyIn", func(t *testing.T) { compareWithCopy(t, CopyIn) })
}

func compareWithCopy(t *testing.T, candidate func(dst, src []byte)) {
	r, source := rand.New(rand.NewPCG(1, 1)), make([]byte, 16*lookAhead)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	for range 200 {
		got, want := make([]byte, len(source)), make([]byte, len(source))
		offset, room, src := r.IntN(Line), r.IntN(15*lookAhead), source[r.IntN(Line):][:r.IntN(15*lookAhead)]
		candidate(got[offset:][:room], src)
		copy(want[offset:][:room], src)
		if !bytes.Equal(got, want) {
			t.Fatalf("%d bytes were copied wrongly into %d at offset %d", len(src), room, offset)
		}
	}
}
