package engine

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
)

// The tables hold the result as printed, or a part of the error.
var hostLists = map[string]string{
	"a, me@b:4":                     "[{a 0} {me@b 4}]",
	"n[08-10,3]:2":                  "[{n08 2} {n09 2} {n10 2} {n3 2}]",
	"r[1-2]n[9-10]-ib":              "[{r1n9-ib 0} {r1n10-ib 0} {r2n9-ib 0} {r2n10-ib 0}]",
	"a,b,a,a:2":                     "[{a 4} {b 0}]",
	"fd00::1:4,[fd00::2]:4,u@[::1]": "[{fd00::1:4 0} {fd00::2 4} {u@::1 0}]",
	"a,,b":                          "empty",
	"-v":                            "start with '-'",
	"me@-v":                         "start with '-'",
	"a;b":                           "may not contain ';'",
	"a:0":                           "slot count",
	"n[3-1]":                        "backwards",
	"n[1-2":                         "not closed",
	"n[0-9223372036854775807]":      "more than",
	"a[1-999]b[1-999]":              "more than",
}

var hostFiles = map[string]string{
	"\ufeff# c\r\n\r\na slots = 4 max_slots=8 # c\r\nb:2\r\nc\r\nc\r\na": "[{a 5} {b 2} {c 2}]",
	"a\n\nb slots=many\n": "line 3: the slot count",
	"a\nb 4\n":            "line 2: unexpected \"4\"",
	"a # c\rb:2\r":        "[{a 0} {b 2}]",
	"a slot=4":            "line 1: unknown option",
	"a:2 slots=4":         "twice",
	"\xff\xfea\x00":       "UTF-16",
	"# nothing\n":         "no host",
}

var addresses = map[string]string{
	"n1:5": "<nil>", "[::1]:5": "<nil>", "[fe80::1%eth0]:5": "<nil>",
	"::1:5000": "write [::1]:5000", "fd00::1:29500": "write [fd00::1]:29500", "::1": "write [::1]:PORT",
	"n1": "not HOST:PORT", ":5": "empty", "n1:0": "port", "n1:65536": "port", "tcp://n1:5": "not HOST:PORT",
}

func TestParsers(t *testing.T) {
	check := func(input, want string, got ...any) {
		if !strings.Contains(fmt.Sprint(got...), want) {
			t.Errorf("%q: got %v, want %s", input, got, want)
		}
	}
	for list, want := range hostLists {
		hosts, err := ParseHosts(list)
		check(list, want, hosts, err)
	}
	for file, want := range hostFiles {
		hosts, err := ParseHostfile(strings.NewReader(file))
		check(file, want, hosts, err)
	}
	for address, want := range addresses {
		check(address, want, CheckAddress(address))
	}
}

func FuzzParsers(f *testing.F) {
	for _, table := range []map[string]string{hostLists, hostFiles, addresses} {
		for seed := range table {
			f.Add(seed)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		listed, _ := ParseHosts(text)
		filed, _ := ParseHostfile(strings.NewReader(text))
		for _, host := range append(listed, filed...) {
			again, err := ParseHosts(host.Name)
			if !slices.Equal(again, []Host{{Name: host.Name}}) || host.Name[0] == '-' || strings.ContainsAny(host.Name, " \n'\"$;[") {
				t.Fatalf("%q gave %+v, which reads back as %v, %v", text, host, again, err)
			}
		}
		if _, _, err := net.SplitHostPort(text); err != nil && CheckAddress(text) == nil {
			t.Fatalf("%q passed, but cannot be dialled", text)
		}
	})
}
