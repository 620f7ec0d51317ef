package state

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

const keyBytes = 32

// Key returns the user's key, 256 random bits as hex text, and makes it if there is none. Hosts that race to
// make it all get the same one.
func Key() ([]byte, error) {
	dir, err := Dir()
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, "key")
	key, err := readKey(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	// NFS can report a link as failed although it was made, so only the read decides.
	makeErr := makeKey(path)
	key, err = readKey(path)
	if errors.Is(err, fs.ErrNotExist) && makeErr != nil {
		return nil, fmt.Errorf("cannot make the key %s: %w", path, makeErr)
	}
	return key, err
}

// makeKey links a finished file into place: unlike a rename, a link never replaces the winner of a race.
func makeKey(path string) error {
	tmp, err := writeTemp(filepath.Dir(path), "key", append(NewSecret(), '\n'), true)
	if err != nil {
		return err
	}
	defer os.Remove(tmp)
	return os.Link(tmp, path)
}

// NewSecret returns 256 fresh random bits as hex text.
func NewSecret() []byte {
	var random [keyBytes]byte
	rand.Read(random[:])
	return hex.AppendEncode(nil, random[:])
}

func readKey(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if mode := info.Mode().Perm(); mode&0o077 != 0 {
		return nil, fmt.Errorf("the key %s is open to other users (mode %04o): remove it, and a new one is made", path, mode)
	}
	if !ours(info) {
		return nil, fmt.Errorf("the key %s belongs to another user: set MUSTER_DIR to a folder of your own", path)
	}
	text, err := io.ReadAll(io.LimitReader(f, 1024))
	if err != nil {
		return nil, err
	}
	key := bytes.TrimSpace(text)
	if raw, err := hex.AppendDecode(nil, key); err != nil || len(raw) != keyBytes {
		return nil, fmt.Errorf("the key %s is not %d hex digits: remove it, and a new one is made", path, 2*keyBytes)
	}
	return key, nil
}
