package wire

import (
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"
)

// shareFrom is the size from which a body is kept in shared memory, so that passing it on costs no copy.
const shareFrom = 256 << 10

// A process keeps bodies in shared memory only while they take less than 1/descriptorShare of its limit on open
// files. Further ones go on the heap, and cross sockets as bytes, so that this limit is no limit on queues. From
// alwaysShareFrom on, memory runs out before descriptors do.
const descriptorShare, alwaysShareFrom = 16, 256 << 20

// sharedBodies counts the bodies of this process that are in shared memory.
var sharedBodies atomic.Int64

func mayShare(size int64) bool {
	var limit syscall.Rlimit
	if size >= alwaysShareFrom || syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return true
	}
	return uint64(sharedBodies.Load()) < limit.Cur/descriptorShare
}

// Blob is the body of a frame: bytes, or open files of which the first holds the bytes. It is immutable. A nil
// Blob is empty.
//
// Files are closed when the last reference is released. Whoever makes or receives a Blob has one reference; Send
// takes its own.
type Blob struct {
	bytes   []byte
	files   []*os.File
	size    int64
	refs    atomic.Int32
	uncount runtime.Cleanup // for a body in shared memory that is dropped without Release
}

// Bytes makes a body of data, which the caller must not change afterwards. It needs no Release.
func Bytes(data []byte) *Blob { return &Blob{bytes: data, size: int64(len(data))} }

// Share makes a body of a copy of head and data, in shared memory if it is large.
func Share(head, data []byte) (*Blob, error) {
	size := len(head) + len(data)
	if size < shareFrom || !mayShare(int64(size)) {
		return Bytes(slices.Concat(head, data)), nil
	}
	return fill(int64(size), func(f *os.File) error {
		_, err := (&net.Buffers{head, data}).WriteTo(f)
		return err
	})
}

// Files makes an empty body that passes files to the other end of a Unix socket. It takes them over.
func Files(files ...*os.File) *Blob { return withFiles(files, 0) }

func withFiles(files []*os.File, size int64) *Blob {
	b := &Blob{files: files, size: size}
	b.refs.Store(1)
	if size > 0 {
		sharedBodies.Add(1)
		b.uncount = runtime.AddCleanup(b, func(struct{}) { sharedBodies.Add(-1) }, struct{}{})
	}
	return b
}

// received makes a body of the descriptors that came with a frame. It takes them over.
func received(files []*os.File, size int64) (*Blob, error) {
	keep := size == 0 || mayShare(size)
	b := withFiles(files, size)
	if keep {
		return b, nil
	}
	defer b.Release()
	data, err := b.Read()
	return Bytes(data), err
}

func fill(size int64, write func(*os.File) error) (*Blob, error) {
	f, err := sharedMemory()
	if err != nil {
		return nil, fmt.Errorf("making shared memory for %d bytes: %w", size, err)
	}
	if err := write(f); err != nil {
		f.Close()
		return nil, err
	}
	return withFiles([]*os.File{f}, size), nil
}

// readBlob takes a body of the given size from a stream. Memory grows only as the bytes really come.
func readBlob(r io.Reader, size int64) (*Blob, error) {
	if size < shareFrom {
		data := make([]byte, size)
		_, err := io.ReadFull(r, data)
		return Bytes(data), err
	}
	if !mayShare(size) {
		data, err := io.ReadAll(io.LimitReader(r, size))
		if err == nil && int64(len(data)) < size {
			err = io.ErrUnexpectedEOF
		}
		return Bytes(data), err
	}
	return fill(size, func(f *os.File) error {
		n, err := io.CopyBuffer(struct{ io.Writer }{f}, io.LimitReader(r, size), make([]byte, shareFrom))
		if err == nil && n < size {
			err = io.ErrUnexpectedEOF
		}
		return err
	})
}

// Len is the number of bytes.
func (b *Blob) Len() int64 {
	if b == nil {
		return 0
	}
	return b.size
}

// Files returns the files that came with the frame. They stay the Blob's.
func (b *Blob) Files() []*os.File {
	if b == nil {
		return nil
	}
	return b.files
}

// Read returns the bytes, which outlive Release. Unless they were in a file, they are not a copy.
func (b *Blob) Read() ([]byte, error) {
	if b == nil {
		return nil, nil
	}
	if b.files == nil {
		return b.bytes, nil
	}
	data := make([]byte, b.size)
	_, err := b.files[0].ReadAt(data, 0)
	return data, err
}

// Retain takes another reference, and returns b.
func (b *Blob) Retain() *Blob {
	if b != nil && b.files != nil {
		b.refs.Add(1)
	}
	return b
}

// Release gives one reference up.
func (b *Blob) Release() {
	if b == nil || b.files == nil {
		return
	}
	if left := b.refs.Add(-1); left != 0 {
		return
	}
	for _, f := range b.files {
		f.Close()
	}
	if b.size > 0 {
		b.uncount.Stop()
		sharedBodies.Add(-1)
	}
}
