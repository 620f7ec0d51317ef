// Package wire carries messages between muster's processes: over Unix sockets, over TLS, and within one process.
//
// A frame is a fixed prefix, a header and a body. The prefix is five little-endian numbers: the header's length
// (32 bits), the count of descriptors passed along (32), the body's length (64), the call (64) and the client (32).
// The header is the message's type name, then a space and its JSON unless that is empty. If descriptors come with
// the frame, the first one holds the body and no body follows the header.
package wire

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
)

// Version changes with every change to frames or messages. Both ends must agree on it.
const Version = 2

const (
	prefixSize = 28
	// maxHeader is above the largest that a job brings: the outcome of each of a million ranks.
	maxHeader = 256 << 20
	// maxRequest bounds a header from a client. The largest lists those ranks.
	maxRequest = 16 << 20
	// maxBody is above a value of the store. Only a Bulky message may have more, up to maxBulk.
	maxBody, maxBulk = 16 << 20, 1 << 40
	maxFiles         = 8
)

// Bulky is a message whose body may be as large as a task's argument.
type Bulky interface{ Bulky() }

// TooLarge stands in for a request or a reply whose header no peer would take. The link, which may be a whole
// host's, lives on.
type TooLarge struct {
	Name  string
	Bytes int
}

func (t TooLarge) Error() string {
	return fmt.Sprintf("the message %s has %d bytes, and the most is %d", t.Name, t.Bytes, maxHeader)
}

// A violation is what ends a link whose peer breaks the format or its limits.
type violation struct{ error }

func violationf(format string, args ...any) error { return violation{fmt.Errorf(format, args...)} }

// Frame is a message with its envelope.
type Frame struct {
	Message any    // a value of a registered type
	Call    uint64 // ties a reply to its request
	Client  uint32 // between an agent and the leader: which of the agent's clients it concerns, or 0
	Body    *Blob  // may be nil
}

// load is the part of the body that counts against a queue. Bulky bodies are bounded by those who send them.
func (f Frame) load() int64 {
	if _, bulky := f.Message.(Bulky); bulky {
		return 0
	}
	return f.Body.Len()
}

var messageTypes = map[string]reflect.Type{}

// Register makes the types of these values known as messages. Call it from init.
func Register(messages ...any) {
	for _, message := range messages {
		t := reflect.TypeOf(message)
		if _, taken := messageTypes[t.Name()]; taken {
			panic("wire: two messages are named " + t.Name())
		}
		messageTypes[t.Name()] = t
	}
}

type prefix struct {
	header, files uint32
	body, call    uint64
	client        uint32
}

// appendHead appends the prefix and header of f.
func appendHead(buf []byte, f Frame, files, headerLimit int) ([]byte, error) {
	t := reflect.TypeOf(f.Message)
	start := len(buf)
	buf = append(append(buf, make([]byte, prefixSize)...), t.Name()...)
	if t.Size() > 0 {
		fields, err := json.Marshal(f.Message)
		if err != nil {
			return nil, err
		}
		buf = append(append(buf, ' '), fields...)
	}
	p := buf[start:]
	if size := len(p) - prefixSize; size > headerLimit && (f.Call != 0 || f.Client != 0) {
		f.Message = TooLarge{t.Name(), size}
		return appendHead(buf[:start], f, files, maxHeader)
	}
	binary.LittleEndian.PutUint32(p, uint32(len(p)-prefixSize))
	binary.LittleEndian.PutUint32(p[4:], uint32(files))
	binary.LittleEndian.PutUint64(p[8:], uint64(f.Body.Len()))
	binary.LittleEndian.PutUint64(p[16:], f.Call)
	binary.LittleEndian.PutUint32(p[24:], f.Client)
	return buf, nil
}

func parsePrefix(b []byte, headerLimit int) (prefix, error) {
	le := binary.LittleEndian
	p := prefix{le.Uint32(b), le.Uint32(b[4:]), le.Uint64(b[8:]), le.Uint64(b[16:]), le.Uint32(b[24:])}
	switch {
	case p.files > maxFiles || p.body > maxBulk:
		return p, violationf("not a frame of muster's: a header of %d bytes, %d descriptors, a body of %d", p.header, p.files, p.body)
	case int64(p.header) > int64(headerLimit):
		return p, violationf("a message of %d bytes: the most is %d", p.header, headerLimit)
	}
	return p, nil
}

func parseHeader(header []byte) (any, error) {
	name, fields, _ := bytes.Cut(header, []byte(" "))
	t, known := messageTypes[string(name)]
	if !known {
		return nil, violationf("unknown message %.40q: the two ends are different versions of muster", name)
	}
	message := reflect.New(t)
	if len(fields) > 0 {
		if err := json.Unmarshal(fields, message.Interface()); err != nil {
			return nil, violationf("message %s: %w", name, err)
		}
	}
	return message.Elem().Interface(), nil
}

// lastHeader spares a pool the parsing of most headers: its tasks, results and items mostly repeat the last.
type lastHeader struct {
	header  []byte
	message any
}

func (l *lastHeader) parse(header []byte) (any, error) {
	if l.message != nil && bytes.Equal(header, l.header) {
		return l.message, nil
	}
	message, err := parseHeader(header)
	if _, bulky := message.(Bulky); bulky && len(header) <= 256 {
		l.header, l.message = append(l.header[:0], header...), message
	}
	return message, err
}

// Messages returns the registered types, by name.
func Messages() map[string]reflect.Type { return maps.Clone(messageTypes) }
