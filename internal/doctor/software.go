package doctor

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
)

//go:embed python/versions.py
var versionsScript string

// pythonTime allows for a first import of torch from a file server.
const pythonTime = time.Minute

func (f *facts) examineSoftware(ctx context.Context, software Software) {
	f.Muster, f.Driver = software.Muster, driverVersion()

	ctx, cancel := context.WithTimeout(ctx, pythonTime)
	defer cancel()
	python := exec.CommandContext(ctx, software.Python, "-c", versionsScript, strconv.Itoa(len(f.GPUs)))
	var stderr strings.Builder
	python.Stderr, python.WaitDelay = &stderr, time.Second
	out, err := python.Output()
	// Each line adds to those before, so what it has found survives a crash or a hang in the driver.
	var found struct {
		Python, Torch string
		ForCPU        bool
	}
	for line := range strings.Lines(string(out)) {
		_ = json.Unmarshal([]byte(line), &found) // a site's own start-up code may print too
	}
	f.Python, f.Torch, f.TorchForCPU = found.Python, found.Torch, found.ForCPU
	if err == nil || errors.Is(err, exec.ErrNotFound) {
		return
	}
	why := cmp.Or(lastwords.Gist(stderr.String()), err.Error())
	if ctx.Err() != nil {
		why = fmt.Sprintf("no answer within %s", pythonTime)
	}
	if f.Python == "" {
		f.PythonError = software.Python + " does not run: " + why
	} else {
		f.TorchError = why
	}
}

// driverVersion is that of the GPUs' kernel module, or empty.
func driverVersion() string {
	version := regexp.MustCompile(`\b\d+(\.\d+)+\b`)
	for _, path := range []string{"/proc/driver/nvidia/version", "/sys/module/amdgpu/version"} {
		if text, err := os.ReadFile(path); err == nil {
			return string(version.Find(text))
		}
	}
	return ""
}
