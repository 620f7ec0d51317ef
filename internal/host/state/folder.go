package state

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// A subfolder of the state folder holds JSON files named SUBJECT.HOST.PID-START.json. No two
// processes use one name, so removing a dead writer's file never removes its successor's; and a host can pick
// out its own files without opening those of a whole cluster.
type subfolder string

const (
	records       subfolder = "jobs"
	announcements subfolder = "rendezvous"
)

const maxFileSize = 8 << 20 // above the longest command line

// tag makes any text fit for a file name.
func tag(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:10])
}

func (s subfolder) put(subject string, content any) (path string, err error) {
	data, err := json.Marshal(content)
	if err != nil {
		return "", err
	}
	root, err := Dir()
	if err != nil {
		return "", err
	}
	me := self()
	dir, name := filepath.Join(root, string(s)), fmt.Sprintf("%s.%s.%d-%s", tag(subject), tag(me.Host), me.PID, me.Start)
	tmp, err := writeTemp(dir, name, data, false)
	if err != nil {
		return "", err
	}
	path = filepath.Join(dir, name+".json")
	if err := os.Rename(tmp, path); err != nil {
		os.Remove(tmp)
		return "", err
	}
	return path, nil
}

// create makes the subfolder if it can.
func (s subfolder) create() {
	if root, err := Dir(); err == nil {
		os.MkdirAll(filepath.Join(root, string(s)), 0o700)
	}
}

// list returns the paths of the files whose names contain part. Opening the folder makes an NFS client ask the
// server whether it changed, whereas the lookup of a name that was once missing is answered from its cache.
func (s subfolder) list(part string) []string {
	root, err := Dir()
	if err != nil {
		return nil
	}
	dir := filepath.Join(root, string(s))
	entries, _ := os.ReadDir(dir)
	var paths []string
	for _, entry := range entries {
		if entry.Type().IsRegular() && strings.Contains(entry.Name(), part) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// load decodes a finished file of this user's, and returns when it was written.
func load(path string, content any) (wrote time.Time, ok bool) {
	if filepath.Ext(path) != ".json" {
		return wrote, false
	}
	f, err := os.Open(path)
	if err != nil {
		return wrote, false
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil || !ours(info) {
		return wrote, false
	}
	return info.ModTime(), json.NewDecoder(io.LimitReader(f, maxFileSize)).Decode(content) == nil
}

func ours(info os.FileInfo) bool {
	owner := int(info.Sys().(*syscall.Stat_t).Uid)
	// NFS gives root's files to "nobody".
	const nobody = 65534
	return owner == os.Geteuid() || owner == nobody && os.Geteuid() == 0
}
