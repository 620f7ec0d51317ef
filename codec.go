package muster

import (
	"bytes"
	"encoding/gob"
	"reflect"

	"github.com/muster/muster/internal/wire"
)

// encode makes a body of a head, which may be empty, and a value.
func encode[T any](head []byte, value T) (*wire.Blob, error) {
	if raw, isBytes := any(&value).(*[]byte); isBytes {
		return wire.Share(head, *raw)
	}
	var buf bytes.Buffer
	// gob cannot write a nil pointer; no bytes stand for it.
	if v := reflect.ValueOf(&value).Elem(); v.Kind() != reflect.Pointer || !v.IsNil() {
		if err := gob.NewEncoder(&buf).Encode(&value); err != nil {
			return nil, err
		}
	}
	return wire.Share(head, buf.Bytes())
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
	err = gob.NewDecoder(bytes.NewReader(data)).Decode(&value)
	return value, err
}
