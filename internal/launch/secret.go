package launch

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/muster/muster/internal/wire/proto"
)

// maxSecretFile stops the reading of a file that has no end, such as /dev/urandom.
const maxSecretFile = 64 << 10

// EnvSecret returns the secret that the user has put in the environment, or nil.
func EnvSecret() []byte { return secretIn([]byte(os.Getenv(proto.EnvSecret))) }

// ReadSecret returns the secret in a file.
func ReadSecret(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxSecretFile+1))
	switch secret := secretIn(text); {
	case err != nil:
		return nil, err
	case len(text) > maxSecretFile:
		return nil, fmt.Errorf("the file has more than %d bytes", maxSecretFile)
	case secret == nil:
		return nil, errors.New("the file is empty")
	default:
		return secret, nil
	}
}

// secretIn drops the white space that files and Kubernetes Secrets tend to end with.
func secretIn(text []byte) []byte {
	text = bytes.TrimSpace(text)
	if len(text) == 0 {
		return nil
	}
	return text
}
