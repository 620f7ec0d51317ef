package muster

import (
	"bytes"
	"encoding/gob"
	"reflect"
	"sync"

	"github.com/muster/muster/internal/wire"
)

// A value crosses as a whole gob stream: the definitions of its types, and then itself. A new encoder or decoder costs
// far more than a small value, so they are used again: an encoder's definitions are put before each of its values,
// and left out for a decoder that has read the same ones.

// maxReused bytes bound what an encoder or decoder that is kept holds on to.
const maxReused = 64 << 10

type codecs struct {
	reusable           bool
	encoders, decoders sync.Pool
}

type encoder struct {
	*gob.Encoder
	output      bytes.Buffer
	definitions []byte
}

type decoder struct {
	*gob.Decoder
	input       bytes.Reader
	definitions []byte
}

var codecsByType sync.Map

func codecsOf(t reflect.Type) *codecs {
	found, ok := codecsByType.Load(t)
	if !ok {
		found, _ = codecsByType.LoadOrStore(t, &codecs{reusable: !hasInterface(t, map[reflect.Type]bool{})})
	}
	return found.(*codecs)
}

// hasInterface reports whether the definitions that a value needs can depend on the value.
func hasInterface(t reflect.Type, seen map[reflect.Type]bool) bool {
	if seen[t] {
		return false
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return hasInterface(t.Elem(), seen)
	case reflect.Map:
		return hasInterface(t.Key(), seen) || hasInterface(t.Elem(), seen)
	case reflect.Struct:
		for i := range t.NumField() {
			if hasInterface(t.Field(i).Type, seen) {
				return true
			}
		}
	}
	return t.Kind() == reflect.Interface
}

// definitionsOf returns all but the last message of a gob stream. Each begins with its length: one byte below 128, or
// the negated count of the bytes that hold it.
func definitionsOf(stream []byte) []byte {
	for start := 0; ; {
		at, length := start+1, uint64(stream[start])
		if length >= 128 {
			end := min(at+256-int(length), len(stream))
			for length = 0; at < end; at++ {
				length = length<<8 | uint64(stream[at])
			}
		}
		if length >= uint64(len(stream)-at) {
			return bytes.Clone(stream[:start])
		}
		start = at + int(length)
	}
}

// encode makes a body of a head, which may be empty, and a value.
func encode[T any](head []byte, value T) (*wire.Blob, error) {
	if raw, isBytes := any(&value).(*[]byte); isBytes {
		return wire.Share(head, *raw)
	}
	// gob cannot write a nil pointer; no bytes stand for it.
	if v := reflect.ValueOf(&value).Elem(); v.Kind() == reflect.Pointer && v.IsNil() {
		return wire.Share(head, nil)
	}
	c := codecsOf(reflect.TypeFor[T]())
	e, used := c.encoders.Get().(*encoder)
	if !used {
		e = &encoder{}
		e.Encoder = gob.NewEncoder(&e.output)
	}
	e.output.Reset()
	e.output.Write(e.definitions)
	if err := e.Encode(&value); err != nil {
		return nil, err
	}
	if c.reusable && e.output.Len() <= maxReused {
		if !used {
			e.definitions = definitionsOf(e.output.Bytes())
		}
		defer c.encoders.Put(e)
	}
	return wire.Share(head, e.output.Bytes())
}

// decode may keep data.
func decode[T any](data []byte) (value T, err error) {
	if len(data) == 0 {
		return value, nil
	}
	if raw, isBytes := any(&value).(*[]byte); isBytes {
		*raw = data
		return value, nil
	}
	c := codecsOf(reflect.TypeFor[T]())
	if !c.reusable || len(data) > maxReused {
		err = gob.NewDecoder(bytes.NewReader(data)).Decode(&value)
		return value, err
	}
	// Each process numbers its types in the order in which it first used them, so the definitions may be others.
	d, used := c.decoders.Get().(*decoder)
	if definitions := definitionsOf(data); used && bytes.Equal(definitions, d.definitions) {
		d.input.Reset(data[len(definitions):])
	} else {
		d = &decoder{definitions: definitions}
		d.input.Reset(data)
		d.Decoder = gob.NewDecoder(&d.input)
	}
	if err = d.Decode(&value); err == nil {
		c.decoders.Put(d)
	}
	return value, err
}
