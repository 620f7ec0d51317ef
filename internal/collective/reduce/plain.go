package reduce

import "unsafe"

type number interface {
	uint8 | int8 | uint16 | int16 | uint32 | int32 | uint64 | int64 | float32 | float64
}

func elements[T number](b []byte) []T {
	if len(b) == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), len(b)/int(unsafe.Sizeof(T(0))))
}

func combinePlain(t Type, op Op, dst, a, b []byte) {
	switch t {
	case Uint8:
		combine[uint8](op, dst, a, b)
	case Int8:
		combine[int8](op, dst, a, b)
	case Uint16:
		combine[uint16](op, dst, a, b)
	case Int16:
		combine[int16](op, dst, a, b)
	case Uint32:
		combine[uint32](op, dst, a, b)
	case Int32:
		combine[int32](op, dst, a, b)
	case Uint64:
		combine[uint64](op, dst, a, b)
	case Int64:
		combine[int64](op, dst, a, b)
	case Float16:
		combineHalves(op, dst, a, b, FromFloat16, ToFloat16)
	case BFloat16:
		combineHalves(op, dst, a, b, FromBFloat16, ToBFloat16)
	case Float32:
		combine[float32](op, dst, a, b)
	case Float64:
		combine[float64](op, dst, a, b)
	}
}

func combine[T number](op Op, dstBytes, aBytes, bBytes []byte) {
	dst := elements[T](dstBytes)
	a, b := elements[T](aBytes)[:len(dst)], elements[T](bBytes)[:len(dst)]
	switch op {
	case Sum:
		for i := range dst {
			dst[i] = a[i] + b[i]
		}
	case Product:
		for i := range dst {
			dst[i] = a[i] * b[i]
		}
	case Min:
		for i := range dst {
			dst[i] = min(a[i], b[i])
		}
	case Max:
		for i := range dst {
			dst[i] = max(a[i], b[i])
		}
	}
}

func combineHalves(op Op, dstBytes, aBytes, bBytes []byte, widen func(uint16) float32, narrow func(float32) uint16) {
	dst, a, b := elements[uint16](dstBytes), elements[uint16](aBytes), elements[uint16](bBytes)
	for i := range dst {
		x, y := widen(a[i]), widen(b[i])
		switch op {
		case Sum:
			x += y
		case Product:
			x *= y
		case Min:
			x = min(x, y)
		case Max:
			x = max(x, y)
		}
		dst[i] = narrow(x)
	}
}

func dividePlain(t Type, data []byte, n int) {
	switch t {
	case Float16:
		divideHalves(data, float32(n), FromFloat16, ToFloat16)
	case BFloat16:
		divideHalves(data, float32(n), FromBFloat16, ToBFloat16)
	case Float32:
		divide(data, float32(n))
	case Float64:
		divide(data, float64(n))
	}
}

func divide[T float32 | float64](data []byte, n T) {
	values := elements[T](data)
	for i, v := range values {
		values[i] = v / n
	}
}

func divideHalves(data []byte, n float32, widen func(uint16) float32, narrow func(float32) uint16) {
	values := elements[uint16](data)
	for i, v := range values {
		values[i] = narrow(widen(v) / n)
	}
}
