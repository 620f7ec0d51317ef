package state

import (
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
)

// FuzzFiles puts any bytes in the place of a job's record, a leader's announcement and the key. What is taken from them
// must be of this version and whole, and the files of a live job beside them must be found and kept.
func FuzzFiles(f *testing.F) {
	dead := self()
	dead.PID = 1 << 30
	for _, writer := range []Process{self(), dead, {Host: "far"}} {
		f.Add(must(json.Marshal(Record{Version: version, Job: "j", Socket: "/s", Leader: []string{"a:1"}, Writer: writer})))
	}
	f.Add(NewSecret())
	f.Add([]byte(`{"version":1,"job":"cut`))
	f.Fuzz(func(t *testing.T, content []byte) {
		dir := isolate(t)
		live := []string{must(Publish(Record{Job: "live"})), must(PostLeader("live", []string{"live:1"}))}
		name := tag("other") + "." + tag(self().Host) + ".1-1.json"
		for _, path := range []string{"jobs/" + name, "rendezvous/" + name, "key"} {
			check(os.WriteFile(filepath.Join(dir, path), content, 0o600))
		}

		found := false
		for _, r := range Records() {
			found = found || r.Job == "live"
			if r.Version != version {
				t.Errorf("listed %+v", r)
			}
		}
		if addrs := FindLeader("other"); addrs != nil && content[0] != '{' && content[0] > ' ' {
			t.Errorf("found the leader at %q", addrs)
		}
		if key, err := Key(); err == nil && len(must(hex.DecodeString(string(key)))) != keyBytes {
			t.Errorf("took the key %q", key)
		}
		Sweep()
		if !found || len(FindLeader("live")) != 1 || !exists(live[0]) || !exists(live[1]) {
			t.Errorf("the live job's files were harmed; its record was listed: %t", found)
		}
	})
}
