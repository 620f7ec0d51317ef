package pmix

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

// PMIx's encoding of version 3, without type descriptions. Numbers are big-endian. A message is a row of fields, and
// each field is a count followed by that many items. What is nested in an item has no count.

type dataType uint16

const (
	typeUndefined dataType = 0
	typeBool      dataType = 1
	typeString    dataType = 3
	typeSize      dataType = 4
	typePID       dataType = 5
	typeInt       dataType = 6
	typeInt32     dataType = 9
	typeUint      dataType = 11
	typeUint16    dataType = 13
	typeUint32    dataType = 14
	typeUint64    dataType = 15
	typeFloat     dataType = 16
	typeDouble    dataType = 17
	typeProc      dataType = 22
	typeInfo      dataType = 24
	typeBytes     dataType = 27
	typeArray     dataType = 39
	typeZipped    dataType = 42
	typeVariable  dataType = 46
)

// widths has the types that are plain numbers, in bytes.
var widths = map[dataType]int{
	typeBool: 1, 2: 1, 7: 1, 12: 1, 30: 1, 32: 1, 33: 1, // byte, int8, uint8, persistence, scope, range
	typeUint16: 2, 8: 2, // int16
	typeInt32: 4, typeUint32: 4, 20: 4, 40: 4, // status, rank
	typeUint64: 8, 10: 8, 19: 8, // int64, time
}

// maxDepth of arrays within arrays. Open MPI nests two.
const maxDepth = 8

// allRanks is the rank that stands for a whole namespace.
const allRanks = math.MaxUint32 - 1

// A proc names a process.
type proc struct {
	namespace string
	rank      uint32
}

// An info is a key with a value, of which only what the server may need is decoded.
type info struct {
	key     string
	kind    dataType
	number  uint64
	text    string
	nested  infos
	encoded []byte // the value, with its type
}

type infos []info

// find returns the zero info if there is none with the key.
func (list infos) find(key string) info {
	for _, i := range list {
		if i.key == key {
			return i
		}
	}
	return info{}
}

// isSet reports whether a flag is true. One without a value is.
func (list infos) isSet(key string) bool {
	i := list.find(key)
	return i.key != "" && (i.kind == typeUndefined || i.number != 0)
}

var errTruncated = errors.New("a message ends too soon")

// unknownType is the error of a message that may be well formed, but has a value whose length we cannot tell.
type unknownType dataType

func (t unknownType) Error() string { return fmt.Sprintf("a value of PMIx's type %d", t) }

// A decoder remembers its first error, and returns zeros from then on.
type decoder struct {
	rest []byte
	err  error
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.rest, d.err = nil, err
	}
}

func (d *decoder) take(n uint64) []byte {
	if n > uint64(len(d.rest)) {
		d.fail(errTruncated)
		return nil
	}
	taken := d.rest[:n:n]
	d.rest = d.rest[n:]
	return taken
}

func (d *decoder) number(width int) (n uint64) {
	for _, b := range d.take(uint64(width)) {
		n = n<<8 | uint64(b)
	}
	return n
}

// nativeWidth reads the type that goes before numbers whose width depends on the machine.
func (d *decoder) nativeWidth() int {
	width := widths[dataType(d.number(2))]
	if width == 0 {
		d.fail(errors.New("a number has no width"))
	}
	return width
}

// native reads an int or a size.
func (d *decoder) native() uint64 { return d.number(d.nativeWidth()) }

// count checks a number of items against what is left, since each takes a byte at least.
func (d *decoder) count(n uint64) int {
	if n > uint64(len(d.rest)) {
		d.fail(errTruncated)
		return 0
	}
	return int(n)
}

func (d *decoder) string() string {
	text, _, _ := bytes.Cut(d.take(d.number(4)), []byte{0})
	return string(text)
}

// cString reads text that ends with a NUL, as the greeting has it.
func (d *decoder) cString() string {
	text, rest, found := bytes.Cut(d.rest, []byte{0})
	d.rest = rest
	if !found {
		d.fail(errTruncated)
	}
	return string(text)
}

func (d *decoder) bytes() []byte { return d.take(d.native()) }

func (d *decoder) proc() proc { return proc{d.string(), uint32(d.number(4))} }

// field reads the count of a field that has one item, which the caller reads next.
func (d *decoder) field() *decoder {
	if d.number(4) != 1 {
		d.fail(errors.New("a field has not one item"))
	}
	return d
}

// repeated reads n items.
func repeated[T any](d *decoder, n uint64, item func() T) (items []T) {
	for left := d.count(n); left > 0 && d.err == nil; left-- {
		items = append(items, item())
	}
	return items
}

// list reads a field with a size, and then unless that is 0 a field with so many items.
func list[T any](d *decoder, item func() T) []T {
	n := d.field().native()
	if n > 0 && d.number(4) != n {
		d.fail(errors.New("a list has two lengths"))
	}
	return repeated(d, n, item)
}

func (d *decoder) procs() []proc { return list(d, d.proc) }

func (d *decoder) infos() infos { return list(d, func() info { return d.info(0) }) }

func (d *decoder) info(depth int) info {
	i := info{key: d.string()}
	d.number(4) // its flags
	start := d.rest
	i.kind = dataType(d.number(2))
	d.items(&i, i.kind, 1, depth)
	i.encoded = start[:len(start)-len(d.rest)]
	return i
}

// items reads n items of one type, and keeps the last.
func (d *decoder) items(into *info, kind dataType, n, depth int) {
	if kind == typeUndefined || n == 0 {
		return
	}
	width := widths[kind]
	if kind == typeSize || kind == typePID || kind == typeInt || kind == typeUint {
		width = d.nativeWidth()
	}
	for ; n > 0 && d.err == nil; n-- {
		switch {
		case width > 0:
			into.number = d.number(width)
		case kind == typeString || kind == typeFloat || kind == typeDouble:
			into.text = d.string()
		case kind == typeBytes || kind == typeZipped:
			into.text = string(d.bytes())
		case kind == typeProc:
			d.proc()
		case kind == typeVariable:
			into.text = d.string() + "=" + d.string()
			d.number(1) // the separator of a path
		case depth == maxDepth:
			d.fail(errors.New("arrays are nested too deeply"))
		case kind == typeInfo:
			into.nested = append(into.nested, d.info(depth+1))
		case kind == typeArray:
			inner := dataType(d.number(2))
			d.items(into, inner, d.count(d.native()), depth+1)
		default:
			d.fail(unknownType(kind))
		}
	}
}

// An encoder's methods append, and return the result.
type encoder []byte

func (e encoder) uint16(n int) encoder { return binary.BigEndian.AppendUint16(e, uint16(n)) }

func (e encoder) uint32(n int) encoder { return binary.BigEndian.AppendUint32(e, uint32(n)) }

func (e encoder) kind(t dataType) encoder { return e.uint16(int(t)) }

func (e encoder) size(n int) encoder {
	return binary.BigEndian.AppendUint64(e.kind(typeUint64), uint64(n))
}

func (e encoder) string(s string) encoder { return append(append(e.uint32(len(s)+1), s...), 0) }

func (e encoder) bytes(b []byte) encoder { return append(e.size(len(b)), b...) }

func (e encoder) proc(p proc) encoder { return e.string(p.namespace).uint32(int(p.rank)) }

// field begins a field of one item.
func (e encoder) field() encoder { return e.uint32(1) }

// list begins a list, whose n items follow.
func (e encoder) list(n int) encoder {
	e = e.field().size(n)
	if n > 0 {
		e = e.uint32(n)
	}
	return e
}

// pair begins a field that is a key with a value, whose payload follows.
func (e encoder) pair(key string, t dataType) encoder { return e.field().string(key).kind(t) }

func (e encoder) pairUint16(key string, n int) encoder { return e.pair(key, typeUint16).uint16(n) }

func (e encoder) pairUint32(key string, n int) encoder { return e.pair(key, typeUint32).uint32(n) }

func (e encoder) pairString(key, s string) encoder { return e.pair(key, typeString).string(s) }

func (e encoder) pairTrue(key string) encoder { return append(e.pair(key, typeBool), 1) }
