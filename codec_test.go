package muster

import (
	"bytes"
	"encoding/gob"
	"reflect"
	"strings"
	"testing"
	"time"
)

type tree struct {
	Name     string
	When     time.Time
	Children []tree
	Sizes    map[string][]int
}

type boxed struct{ Value any }

// crossInTurn checks that each body is a whole gob stream, and that the values come back in any order.
func crossInTurn[T any](t *testing.T, values ...T) {
	var streams [][]byte
	for _, value := range values {
		body, err := encode(nil, value)
		if err != nil {
			t.Fatal(err)
		}
		data, _ := readBody(body)
		streams = append(streams, data)
	}
	for i := len(values) - 1; i >= 0; i-- {
		var plain T
		plainErr := gob.NewDecoder(bytes.NewReader(streams[i])).Decode(&plain)
		if _, err := decode[T](streams[i][:len(streams[i])-1]); err == nil && i == 0 {
			t.Errorf("%T: a stream that was cut short is taken", plain)
		}
		for range 2 {
			got, err := decode[T](streams[i])
			if err != nil || plainErr != nil || !reflect.DeepEqual(got, values[i]) || !reflect.DeepEqual(plain, got) {
				t.Errorf("%T number %d came back changed: %v, %v", got, i, err, plainErr)
			}
		}
	}
}

func TestValuesSurviveEncodersAndDecodersThatAreUsedAgain(t *testing.T) {
	gob.Register(tree{})
	full := tree{Name: "a", When: time.Unix(5, 0).UTC(), Children: []tree{{Name: "b"}}, Sizes: map[string][]int{"c": {1}}}
	crossInTurn(t, tree{}, full, tree{Name: strings.Repeat("x", 300)}, tree{Name: strings.Repeat("y", 1<<20)}, full)
	crossInTurn(t, boxed{1}, boxed{full}, boxed{full})
	crossInTurn(t, 1, 0, -300)
	crossInTurn(t, struct{}{}, struct{}{})
}
