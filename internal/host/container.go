package host

import (
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// InsideEnroot reports whether a folder, which need not exist, lies in the files that enroot keeps on this host for a
// container. No other host can see it then.
func InsideEnroot(dir string) bool {
	var top, own unix.Stat_t
	for unix.Stat(dir, &own) != nil && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	return unix.Stat("/", &top) == nil && own.Dev == top.Dev && isEnroot(root())
}

// isEnroot knows the two ways in which pyxis starts an image: unpacked into a folder that it names, or under a FUSE
// overlay. An unpacked image on a network file system may be shared, and so does not count.
func isEnroot(fsys fs.FS) (found bool) {
	for line := range strings.Lines(read(fsys, "proc/self/mountinfo")) {
		before, after, _ := strings.Cut(line, " - ")
		kind, _, _ := strings.Cut(after, " ")
		if mount := strings.Fields(before); len(mount) >= 5 && mount[4] == "/" {
			local := slices.Contains([]string{"ext4", "xfs", "btrfs", "zfs", "tmpfs"}, kind)
			found = local && strings.Contains(mount[3], "/pyxis_") || kind == "fuse.fuse-overlayfs"
		}
	}
	return found
}
