package launch

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/muster/muster/internal/wire/proto"
)

func TestASecretIsTheSameFromTheVariableAndFromAFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "secret")
	for text, want := range map[string]string{" a b\r\n": "a b", "\n": "", "": ""} {
		t.Setenv(proto.EnvSecret, text)
		if got := EnvSecret(); string(got) != want || (got == nil) != (want == "") {
			t.Errorf("the variable %q gave %q", text, got)
		}
		os.WriteFile(path, []byte(text), 0o600)
		if got, err := ReadSecret(path); string(got) != want || (err != nil) != (want == "") {
			t.Errorf("the file %q gave %q, %v", text, got, err)
		}
	}
	if _, err := ReadSecret("/dev/zero"); err == nil || !strings.Contains(err.Error(), "more than 65536 bytes") {
		t.Errorf("an endless file gave %v", err)
	}
}
