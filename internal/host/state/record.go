package state

import (
	"cmp"
	"os"
	"slices"
	"time"
)

// version is that of the files' format.
const version = 1

// A Record tells the user's other shells of a running job. It holds no secret.
type Record struct {
	Version int       `json:"version"`
	Job     string    `json:"job"`
	Name    string    `json:"name,omitempty"`
	Host    string    `json:"host"`
	Mode    string    `json:"mode"`
	Ranks   int       `json:"ranks"`
	Nodes   int       `json:"nodes"`
	Started time.Time `json:"started"`
	Command []string  `json:"command"`
	Socket  string    `json:"socket"`
	Leader  []string  `json:"leader,omitempty"` // host:port
	Writer  Process   `json:"writer"`

	NodeTimeout time.Duration `json:"node_timeout"` // for which the leader may be silent
}

// Publish writes r, with its Version and Writer filled in, and its Host if that is empty. It replaces this
// process's earlier record of the job. The caller removes path when the job ends.
func Publish(r Record) (path string, err error) {
	r.Version, r.Writer = version, self()
	r.Host = cmp.Or(r.Host, r.Writer.Host)
	return records.put(r.Job, r)
}

// Withdraw removes the records of a job, which leaders that are lost have left.
func Withdraw(job string) {
	for _, path := range records.list(tag(job) + ".") {
		os.Remove(path)
	}
}

// Records returns, oldest first, the records of this host's live jobs and of all jobs on other hosts, which may
// be dead. It skips the files that it cannot understand.
func Records() []Record {
	var found []Record
	for _, path := range records.list("") {
		var r Record
		if wrote, ok := load(path, &r); ok && r.Version == version && !r.Writer.gone(wrote) {
			found = append(found, r)
		}
	}
	slices.SortStableFunc(found, func(a, b Record) int { return a.Started.Compare(b.Started) })
	return found
}
