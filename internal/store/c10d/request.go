package c10d

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/muster/muster/internal/store"
)

// A request is an opcode and its fields, with no framing. Integers are in the client's byte order, which we take to be
// little-endian. Keys and values follow a 64-bit length, and lists a 64-bit count.
type opcode byte

const (
	opValidate opcode = iota
	opSet
	opCompareSet
	opGet
	opAdd
	opCheck
	opWait
	opNumKeys
	opDelete
	opAppend
	opMultiGet
	opMultiSet
	opCancelWait
	opPing
	opQueuePush
	opQueuePop
	opQueueLen
	opListKeys
	opBarrier
)

const (
	magic      = 0x3C85F7CE // the field of opValidate
	maxKeys    = 128 << 10  // in one request
	bufferSize = 2 << 10
)

// A request's slices are reused for the next one; the strings and bytes in them are not.
type request struct {
	op     opcode
	keys   []string
	values [][]byte
	number int64
}

// A decoder reads one client's requests. After an error it reads nothing more, and its fields come out empty.
type decoder struct {
	in      *bufio.Reader
	held    *claim // grows with the request
	err     error
	started bool
	old     bool // torch up to 2.1, which has no opValidate and numbers the rest from 0
}

// await waits for the first byte of a request.
func (d *decoder) await() error {
	_, err := d.in.Peek(1)
	return err
}

// decode fills an empty request.
func (d *decoder) decode(r *request) error {
	r.op = d.opcode()
	switch r.op {
	case opValidate:
		if d.uint32() != magic {
			d.fail(errors.New("it is not a TCPStore client"))
		}
	case opPing:
		r.number = int64(d.uint32())
	case opNumKeys, opListKeys, opCancelWait:
	case opGet, opDelete, opQueuePop, opQueueLen:
		d.key(r)
	case opSet, opAppend, opQueuePush:
		d.key(r)
		d.value(r)
	case opCompareSet:
		d.key(r)
		d.value(r)
		d.value(r)
	case opAdd, opBarrier:
		d.key(r)
		r.number = int64(d.uint64())
	case opCheck, opWait, opMultiGet, opMultiSet:
		for n := d.size("list of keys", maxKeys); n > 0 && d.err == nil; n-- {
			d.key(r)
			if r.op == opMultiSet {
				d.value(r)
			}
		}
	default:
		d.fail(fmt.Errorf("unknown request %d", r.op))
	}
	return d.err
}

func (r *request) empty() { *r = request{keys: reuse(r.keys), values: reuse(r.values)} }

// reuse empties a slice, and lets go of a long one.
func reuse[T any](s []T) []T {
	if cap(s) > 16 {
		return nil
	}
	clear(s)
	return s[:0]
}

func (d *decoder) opcode() opcode {
	op := opcode(d.take(1)[0])
	if !d.started {
		d.started, d.old = true, op != opValidate
		if !d.old {
			field, _ := d.in.Peek(4) // an old set's key length is never the magic number
			d.old = len(field) == 4 && binary.LittleEndian.Uint32(field) <= store.MaxKeySize
		}
	}
	if !d.old {
		return op
	}
	if op >= opCancelWait {
		d.fail(errors.New("it is not a TCPStore client"))
	}
	return op + 1
}

func (d *decoder) key(r *request) {
	r.keys = append(r.keys, string(d.field(d.size("key", store.MaxKeySize))))
}

func (d *decoder) value(r *request) {
	n := d.size("value", store.MaxValueSize)
	value := d.field(n)
	if n <= bufferSize {
		value = bytes.Clone(value)
	}
	r.values = append(r.values, value)
}

func (d *decoder) size(of string, limit uint64) int {
	n := d.uint64()
	if n > limit {
		d.fail(fmt.Errorf("it sent a %s of length %d, and the most is %d", of, n, limit))
		return 0
	}
	return int(n)
}

func (d *decoder) uint32() uint32 { return binary.LittleEndian.Uint32(d.take(4)) }
func (d *decoder) uint64() uint64 { return binary.LittleEndian.Uint64(d.take(8)) }

// take returns the next n bytes, up to bufferSize, or after an error eight zeros. They last until the next call.
func (d *decoder) take(n int) []byte {
	var data []byte
	if d.err == nil {
		data, d.err = d.in.Peek(n)
		_, _ = d.in.Discard(len(data))
	}
	if d.err != nil {
		return make([]byte, 8)
	}
	return data
}

// field is take for a key or a value. It allocates a long one in step with what has arrived, as the client may
// never send n bytes.
func (d *decoder) field(n int) []byte {
	if n <= bufferSize {
		d.fail(d.held.grow(store.WaitOverhead + n))
		return d.take(n)
	}
	var data []byte
	for len(data) < n && d.err == nil {
		have := len(data)
		more := min(n-have, max(3*have, 4*bufferSize))
		d.err = d.held.grow(more)
		if d.err == nil {
			data = slices.Grow(data, more)[:have+more]
			_, d.err = io.ReadFull(d.in, data[have:])
		}
	}
	return data
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}
