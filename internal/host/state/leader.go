package state

import (
	"os"
	"time"
)

// An announcement tells the agents of one launch where their leader listens.
type announcement struct {
	Version int      `json:"version"`
	Launch  string   `json:"launch"`
	Leader  []string `json:"leader"`
	Writer  Process  `json:"writer"`
}

// PostLeader leaves the addresses of a launch's leader for FindLeader, in place of any that an earlier launch of
// that name left. The caller removes path when the job ends.
func PostLeader(launch string, addrs []string) (path string, err error) {
	for _, stale := range announcements.list(tag(launch)) {
		os.Remove(stale)
	}
	return announcements.put(launch, announcement{version, launch, addrs, self()})
}

// FindLeader returns the addresses last posted for a launch, or none. They are those of an earlier launch of the
// same name if that was killed on another host and the new leader has not posted yet.
func FindLeader(launch string) []string {
	paths := announcements.list(tag(launch))
	if len(paths) == 0 {
		// The listing says nothing new while an NFS client remembers that the folder itself was missing.
		announcements.create()
	}
	var addrs []string
	var newest time.Time
	for _, path := range paths {
		var n announcement
		if wrote, ok := load(path, &n); ok && n.Version == version && wrote.After(newest) && !n.Writer.gone(wrote) {
			addrs, newest = n.Leader, wrote
		}
	}
	return addrs
}
