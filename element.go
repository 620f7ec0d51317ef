package muster

import (
	"unsafe"

	"github.com/muster/muster/internal/collective/reduce"
)

// Element is a type that collectives carry. Types defined as uint16 are left out, since another package's 16-bit
// float would be added up as an integer.
type Element interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | uint16 | ~uint32 | ~uint64 |
		Float16 | BFloat16 | ~float32 | ~float64
}

// Float16 holds the bits of an IEEE 754 half-precision number.
type Float16 uint16

// NewFloat16 rounds x to the nearest Float16.
func NewFloat16(x float32) Float16 { return Float16(reduce.ToFloat16(x)) }

// Float32 converts x, exactly.
func (x Float16) Float32() float32 { return reduce.FromFloat16(uint16(x)) }

// BFloat16 holds the upper half of a float32's bits.
type BFloat16 uint16

// NewBFloat16 rounds x to the nearest BFloat16.
func NewBFloat16(x float32) BFloat16 { return BFloat16(reduce.ToBFloat16(x)) }

// Float32 converts x, exactly.
func (x BFloat16) Float32() float32 { return reduce.FromBFloat16(uint16(x)) }

// Op is a way to combine elements. Integers wrap, and a NaN wins.
type Op uint8

// The reductions.
const (
	Sum Op = iota
	Product
	Min
	Max
	Average // of integers, rounded towards zero
)

// String is the name that Python and error messages have for op, such as "sum".
func (op Op) String() string { return reduce.Op(op).String() }

// typeOf asks only what the compiler can answer, but for the types that share uint16's representation.
func typeOf[T Element]() reduce.Type {
	one := T(1)
	size, float, signed := unsafe.Sizeof(one), one/2 != 0, -one < 0
	switch {
	case float && size == 4:
		return reduce.Float32
	case float:
		return reduce.Float64
	case signed:
		return [...]reduce.Type{1: reduce.Int8, 2: reduce.Int16, 4: reduce.Int32, 8: reduce.Int64}[size]
	case size == 2:
		switch any(one).(type) {
		case Float16:
			return reduce.Float16
		case BFloat16:
			return reduce.BFloat16
		}
	}
	return [...]reduce.Type{1: reduce.Uint8, 2: reduce.Uint16, 4: reduce.Uint32, 8: reduce.Uint64}[size]
}

func bytesOf[T Element](data []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(T(0))))
}
