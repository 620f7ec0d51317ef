package tcp

import (
	"bytes"
	"io"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/collective/frame"
)

// pair connects two sockets through a buffer so small that large frames are written and read in many parts.
func pair(t testing.TB, key *[32]byte) (*Conn, *Conn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	if err == nil {
		err = unix.SetsockoptInt(fds[0], unix.SOL_SOCKET, unix.SO_SNDBUF, 4096)
	}
	if err != nil {
		t.Fatal(err)
	}
	writer, reader := New(fds[0], key, nil), New(fds[1], nil, key)
	t.Cleanup(writer.Close)
	t.Cleanup(reader.Close)
	return writer, reader
}

func TestFramesSurvivePartialWrites(t *testing.T) {
	sizes := []int{0, 1, MaxPayload, 5, copyLimit, copyLimit + 1, 0, 70_001, 3}
	payload := func(i int) []byte { return bytes.Repeat([]byte{byte(i), 1, 2}, sizes[i])[:sizes[i]] }
	for _, key := range []*[32]byte{nil, {1}} {
		writer, reader := pair(t, key)
		for sent, received := 0, 0; received < len(sizes); writer.Flush() {
			for sent < len(sizes) && writer.Write(&frame.Header{Stream: frame.Stream{Tag: int64(sent)}}, payload(sent)) {
				sent++
			}
			h, got, err := reader.Peek()
			if err != nil || h != nil && (h.Tag != int64(received) || !bytes.Equal(got, payload(received))) {
				t.Fatalf("frame %d: %v, %d bytes, %v", received, h, len(got), err)
			}
			if h != nil {
				reader.Release()
				received++
			}
		}
	}
}

func TestEncryptedFramesAreUnreadableAndCannotBeChangedOrRepeated(t *testing.T) {
	secret, key := []byte("the model's weights"), &[32]byte{1}
	writer, _ := pair(t, key)
	writer.Write(new(frame.Header), secret)
	record := writer.out
	if bytes.Contains(record, secret) {
		t.Fatal("the payload is in the clear")
	}
	changed := bytes.Clone(record)
	changed[lengthSize] ^= 1
	for want, stream := range [][]byte{changed, bytes.Repeat(record, 2)} {
		if got, err := readAll(t, key, stream); got != want || err != frame.ErrCorrupt {
			t.Errorf("read %d frames and %v, want %d and an error", got, err, want)
		}
	}
}

func readAll(t testing.TB, key *[32]byte, stream []byte) (frames int, err error) {
	writer, reader := pair(t, key)
	_, _ = unix.Write(writer.socket, stream)
	_ = unix.Shutdown(writer.socket, unix.SHUT_WR)
	for err == nil {
		var h *frame.Header
		h, _, err = reader.Peek()
		if h != nil {
			reader.Release()
			frames++
		}
	}
	return frames, err
}

func FuzzPeek(f *testing.F) {
	f.Add(append([]byte{byte(frame.HeaderSize + 1)}, make([]byte, 70)...))
	f.Add(bytes.Repeat([]byte{0xff}, 20))
	f.Fuzz(func(t *testing.T, stream []byte) {
		frames, err := readAll(t, nil, stream)
		if frames*(lengthSize+frame.HeaderSize) > len(stream) || err != io.EOF && err != frame.ErrCorrupt {
			t.Fatalf("%d frames and %v from %d bytes", frames, err, len(stream))
		}
	})
}
