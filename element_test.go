package muster

import (
	"testing"

	"github.com/muster/muster/internal/collective/reduce"
)

func TestEachElementHasItsType(t *testing.T) {
	type celsius float32
	for i, each := range [][2]reduce.Type{
		{typeOf[int8](), reduce.Int8}, {typeOf[int16](), reduce.Int16}, {typeOf[int32](), reduce.Int32},
		{typeOf[int64](), reduce.Int64}, {typeOf[int](), reduce.Int64},
		{typeOf[uint8](), reduce.Uint8}, {typeOf[uint16](), reduce.Uint16}, {typeOf[uint32](), reduce.Uint32},
		{typeOf[uint64](), reduce.Uint64}, {typeOf[uint](), reduce.Uint64},
		{typeOf[Float16](), reduce.Float16}, {typeOf[BFloat16](), reduce.BFloat16},
		{typeOf[float32](), reduce.Float32}, {typeOf[float64](), reduce.Float64}, {typeOf[celsius](), reduce.Float32},
	} {
		if each[0] != each[1] {
			t.Errorf("case %d: got %v, want %v", i, each[0], each[1])
		}
	}
}
