// Package state keeps what muster leaves on disk while jobs run: the per-user key, a record of each job, the
// announcements by which agents find their leader, and the agents' sockets. Only the key and the history outlive them.
//
// The state folder may be shared between hosts over NFS, so nothing here takes a lock: a file appears whole
// under a name that only its writer uses, and a host removes only what its own dead processes left.
package state

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// WaitLimit is how long a job waits for a write that it can do without. A file server may hang for hours.
const WaitLimit = time.Second

// Dir returns the state folder, which need not exist yet and may be read-only.
func Dir() (string, error) {
	if dir := os.Getenv("MUSTER_DIR"); dir != "" {
		return filepath.Abs(dir)
	}
	// The XDG specification has relative paths ignored.
	if base := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(base) {
		return filepath.Join(base, "muster"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", errors.New("no state folder: set MUSTER_DIR or HOME")
	}
	return filepath.Abs(filepath.Join(home, ".local", "state", "muster"))
}

// writeTemp writes data to a new private file in dir, under a name that readers skip, and returns its path.
func writeTemp(dir, prefix string, data []byte, durable bool) (string, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	f, err := os.CreateTemp(dir, prefix+".*.tmp")
	if err != nil {
		return "", err
	}
	_, err = f.Write(data)
	if err == nil && durable {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err != nil {
		os.Remove(f.Name())
		return "", fmt.Errorf("write to %s: %w", dir, err)
	}
	return f.Name(), nil
}
