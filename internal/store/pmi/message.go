// Package pmi speaks PMI-1, the protocol by which MPICH and its relatives find each other: lines of key=value
// fields over an inherited socket, each request answered before the next is sent.
//
// The server offers no sub-group barriers (subversion 2).
package pmi

import "strings"

// A message is one line, without its line feed.
type message string

// field returns the named field, or "" if there is none. It does not look inside free text.
func (m message) field(name string) string {
	for word := range strings.FieldsSeq(string(m)) {
		key, value, _ := strings.Cut(word, "=")
		if key == name {
			return value
		}
		if key == "value" {
			break
		}
	}
	return ""
}

// text returns a field that runs to the end of the line, and so may hold spaces.
func (m message) text(name string) (string, bool) {
	_, text, ok := strings.Cut(string(m), " "+name+"=")
	return text, ok
}
