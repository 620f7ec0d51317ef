// Package printable makes text that came from a rank or a user safe to show.
package printable

import (
	"strings"
	"unicode"
)

// Line makes a line from a rank safe for a terminal: colours are dropped, and other controls become U+FFFD.
func Line(line string) string {
	var plain strings.Builder
	for {
		before, after, found := strings.Cut(line, "\x1b[")
		plain.WriteString(before)
		if !found {
			break
		}
		line = after[strings.IndexFunc(after, func(r rune) bool { return '@' <= r && r <= '~' })+1:]
	}
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\t':
			return ' '
		case unicode.IsControl(r), unicode.Is(unicode.Bidi_Control, r):
			return unicode.ReplacementChar
		}
		return r
	}, plain.String())
}
