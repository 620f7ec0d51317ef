package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"unicode"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/job"
)

// countInTorch prints what torchrun makes of --nproc-per-node, or 0 where auto would count the CPUs.
const countInTorch = `import sys, torch.distributed.run as run, torch
kind: str = sys.argv[1]
print(0 if kind == "auto" and not torch.accelerator.is_available() else run.determine_local_world_size(kind))`

func (f *torchrunFlags) parsePerNode(text string) error {
	f.PerNode = text
	if text != "" && unicode.IsLetter(rune(text[0])) || number(new(int), 1, job.MaxRanksPerNode).Set(text) == nil {
		return nil
	}
	return fmt.Errorf("give gpu, cpu, auto, a kind of device such as xpu, or a number from 1 to %d", job.MaxRanksPerNode)
}

// countDevices asks torch about devices that muster cannot count. That takes seconds, but any plug-in may add a kind.
func (f *torchrunFlags) countDevices() error {
	kind := f.PerNode
	if _, err := strconv.Atoi(kind); err == nil || kind == "cpu" {
		return nil
	}
	_, noGPUs := host.GPUs(os.Environ())
	other := host.UncountedAccelerator()
	if kind == "auto" && noGPUs == nil || kind == "gpu" && (noGPUs == nil || other == "") {
		return nil
	}
	count, err := 0, errors.ErrUnsupported
	if kind == "npu" {
		count, err = host.NPUs(os.Environ())
	}
	if err != nil {
		count, err = f.askTorch(kind)
	}
	switch {
	case err != nil && kind == "auto": // the launch does what it can without torch
	case err != nil:
		return fmt.Errorf("--nproc-per-node %s: torch cannot count such devices (%w); give gpu, cpu, auto or a number", kind, err)
	case count > 0:
		f.PerNode = strconv.Itoa(count)
	case kind != "auto":
		return fmt.Errorf("--nproc-per-node %s: torch finds no such device", kind)
	default:
		f.PerNode = "cpu"
		if other != "" {
			fmt.Fprintf(os.Stderr, "muster: this torch cannot use %s, so auto starts a rank for each CPU\n", other)
		}
	}
	return nil
}

func (f *torchrunFlags) askTorch(kind string) (int, error) {
	ctx, cancel := context.WithTimeout(context.Background(), f.StartTimeout)
	defer cancel()
	out, err := exec.CommandContext(ctx, torchrunPython(), "-c", countInTorch, kind).Output()
	if failure, ok := errors.AsType[*exec.ExitError](err); ok && len(failure.Stderr) > 0 {
		return 0, errors.New(lastwords.Gist(string(failure.Stderr)))
	} else if err != nil {
		return 0, err
	}
	last := bytes.LastIndexByte(bytes.TrimSpace(out), '\n') // a plug-in may print as it loads
	return strconv.Atoi(strings.TrimSpace(string(bytes.TrimSpace(out)[last+1:])))
}
