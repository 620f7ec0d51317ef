package rendezvous

import (
	"io"
	"strings"
	"testing"

	"github.com/muster/muster/internal/store/pmi"
)

// FuzzFetch checks that whatever a launcher answers, a contact has an address to dial and a secret.
func FuzzFetch(f *testing.F) {
	const greeting = "cmd=response_to_init\ncmd=maxes keylen_max=64 vallen_max=64\ncmd=my_kvsname\ncmd=barrier_out\n"
	for _, values := range []string{"secret 1 a:1", "secret 0", "secret -1", " 1 a:1", "secret 99999999999 a:1"} {
		f.Add(values)
	}
	f.Fuzz(func(t *testing.T, values string) {
		replies := greeting
		for value := range strings.SplitSeq(values, " ") {
			replies += "cmd=get_result value=" + value + "\n"
		}
		contact, err := fetch(must(pmi.NewClient(struct {
			io.Reader
			io.Writer
		}{strings.NewReader(replies), io.Discard})))
		if err == nil && (len(contact.Addrs) == 0 || len(contact.Secret) == 0) {
			t.Errorf("got %q", contact)
		}
	})
}
