package state

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// socketRoots are where the socket folder may be, in order of preference. TMPDIR is no candidate: schedulers give
// each job its own, often too long for a socket's address. The second serves containers with a read-only root.
var socketRoots = []string{"/tmp", "/dev/shm"}

const maxSocketPath = 103 // macOS; Linux allows 107

// SocketPath returns where an agent of a job listens, in a local folder that only this user can enter.
func SocketPath(job string, node int) (string, error) {
	var problems []string
	for _, root := range socketRoots {
		dir := socketDir(root)
		err := os.Mkdir(dir, 0o700)
		if err == nil || errors.Is(err, fs.ErrExist) {
			err = checkPrivate(dir)
		}
		if err != nil {
			problems = append(problems, err.Error())
			continue
		}
		path := fmt.Sprintf("%s/%s.%d%s", dir, job, node, socketSuffix())
		if strings.ContainsAny(job, "/\x00") || len(path) > maxSocketPath {
			return "", fmt.Errorf("the job id %q cannot name a socket", job)
		}
		return path, nil
	}
	return "", fmt.Errorf("no folder for muster's sockets: %s", strings.Join(problems, "; "))
}

// ScratchFolder is for the small files of the agent that listens at the socket.
func ScratchFolder(socket string) string { return strings.TrimSuffix(socket, ".sock") + scratchSuffix }

// MPIFolder is for the files of one of a job's MPI worlds. It is beside an agent's socket, and not in that agent's
// scratch folder, since all the job's agents on a host must name the same.
func MPIFolder(socket string, world int) string {
	return filepath.Join(filepath.Dir(socket), jobOf(socket)+mpiInfix+strconv.Itoa(world))
}

const scratchSuffix, mpiInfix = ".d", ".mpi-"

func jobOf(path string) string {
	job, _, _ := strings.Cut(filepath.Base(path), ".")
	return job
}

// socketSuffix keeps apart the jobs of different state folders, and of containers that share /tmp.
func socketSuffix() string {
	host, _ := os.Hostname()
	dir, _ := Dir()
	return "." + tag(host + " " + dir)[:8] + ".sock"
}

// LocalSockets returns the sockets of the agents that share this host and this state folder, dead ones included.
func LocalSockets() []string {
	suffix := socketSuffix()
	return slices.DeleteFunc(allSockets(), func(path string) bool { return !strings.HasSuffix(path, suffix) })
}

func allSockets() []string {
	var paths []string
	for _, dir := range socketDirs() {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if entry.Type() == fs.ModeSocket {
				paths = append(paths, filepath.Join(dir, entry.Name()))
			}
		}
	}
	return paths
}

// socketDirs returns the socket folders that exist and are this user's alone.
func socketDirs() (dirs []string) {
	for _, root := range socketRoots {
		if dir := socketDir(root); checkPrivate(dir) == nil {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

func socketDir(root string) string {
	return filepath.Join(root, "muster-"+strconv.Itoa(os.Geteuid()))
}

func checkPrivate(dir string) error {
	info, err := os.Lstat(dir)
	switch {
	case err != nil:
		return err
	case !info.IsDir():
		return fmt.Errorf("%s is a link or a file, not a folder", dir)
	case int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid():
		return fmt.Errorf("%s belongs to another user", dir)
	case info.Mode().Perm() != 0o700:
		return fmt.Errorf("%s has mode %04o, not 0700", dir, info.Mode().Perm())
	}
	return nil
}

// unbound reports whether no process holds the socket at path. A stream is also refused by a socket that does not
// listen yet; a datagram is told that such a socket has the wrong type, without its owner noticing.
// Sandboxes that imitate Linux may refuse every datagram, so the stream must be refused too.
func unbound(path string) bool {
	return refuses("unixgram", path) && refuses("unix", path)
}

func refuses(network, path string) bool {
	conn, err := net.Dial(network, path)
	if err == nil {
		conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}
