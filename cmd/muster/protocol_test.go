package main

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/muster/muster/internal/wire"
)

// TestTheVersionChangesWithTheMessages is here because this program has them all. testdata/protocol.txt has a line for
// each version, which never changes once it is released.
func TestTheVersionChangesWithTheMessages(t *testing.T) {
	digest, messages := sha256.New(), wire.Messages()
	for _, name := range slices.Sorted(maps.Keys(messages)) {
		fmt.Fprintln(digest, name, shape(messages[name], nil))
	}
	text, err := os.ReadFile("testdata/protocol.txt")
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	want := fmt.Sprintf("%d %x", wire.Version, digest.Sum(nil)[:8])
	if n := len(lines); lines[n-1] != want || n != wire.Version {
		t.Errorf("the messages are now %q, after %q: raise wire.Version, in Python too, and add its line", want, lines[n-1])
	}
}

// shape is all about a type that shows in its JSON.
func shape(t reflect.Type, within []reflect.Type) string {
	switch {
	case slices.Contains(within, t):
		return "itself"
	case t.PkgPath() == "net/netip":
		return t.Name()
	case t.Kind() == reflect.Map:
		return shape(t.Key(), within) + ":" + shape(t.Elem(), within)
	case t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice || t.Kind() == reflect.Array:
		return t.Kind().String() + " " + shape(t.Elem(), within)
	case t.Kind() != reflect.Struct:
		return t.Kind().String()
	}
	var fields []string
	for field := range t.Fields() {
		if (field.IsExported() || field.Anonymous) && field.Tag.Get("json") != "-" {
			fields = append(fields, field.Name+string(field.Tag)+" "+shape(field.Type, append(within, t)))
		}
	}
	slices.Sort(fields)
	return fmt.Sprint(fields)
}
