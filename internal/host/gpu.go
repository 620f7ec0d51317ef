package host

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/host/environ"
)

// GPUs returns how many accelerators a program with this environment can use. Having none is an error, which says
// why.
func GPUs(env []string) (int, error) {
	// A cgroup that confines a job to its own GPUs leaves the others in /dev. access(2) heeds it, and wakes no driver.
	return gpus(root(), func(device string) bool { return unix.Access("/"+device, unix.R_OK|unix.W_OK) == nil }, env)
}

// A vendor is one kind of accelerator.
type vendor struct {
	devices   []string // its files
	variables []string // that choose among them; the first that is set counts
}

func gpus(fsys fs.FS, usable func(device string) bool, env []string) (int, error) {
	vendors := []vendor{
		{numberedDevices(fsys, "nvidia"), []string{"CUDA_VISIBLE_DEVICES"}},
		// HIP obeys the first two, and applies them to the devices that the third leaves.
		{amdDevices(fsys), []string{"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}},
		{numberedDevices(fsys, "davinci"), []string{"ASCEND_RT_VISIBLE_DEVICES"}},
	}
	// Without any device files, as under WSL or before a driver's first use, a variable is taken at its word.
	blind := !slices.ContainsFunc(vendors, func(v vendor) bool { return len(v.devices) > 0 })
	unchosen := 0
	for _, v := range vendors {
		count := len(slices.DeleteFunc(v.devices, func(device string) bool { return !usable(device) }))
		if unchosen == 0 {
			unchosen = count
		}
		if blind {
			count = math.MaxInt
		}
		for _, key := range v.variables {
			if list, set := environ.Lookup(env, key); set && count > 0 {
				return countVisible(key, list, count)
			}
		}
	}
	switch {
	case unchosen > 0:
		return unchosen, nil
	case blind:
		return 0, errors.New("no GPU found: /dev has none of NVIDIA, AMD or Ascend, and CUDA_VISIBLE_DEVICES is not set")
	}
	return 0, errors.New("this process may use none of the GPUs in /dev: ask the scheduler for some, or check their permissions")
}

// countVisible follows CUDA: the list ends at the first entry that is no device, and a repeat spoils all of it.
func countVisible(key, list string, devices int) (int, error) {
	seen := make(map[string]bool)
	for device := range strings.SplitSeq(list, ",") {
		device = strings.TrimSpace(device)
		index, err := strconv.Atoi(device)
		if (err != nil || index < 0 || index >= devices) && !isUUID(device) {
			break
		}
		if seen[device] {
			return 0, fmt.Errorf("%s=%q names device %s twice", key, list, device)
		}
		seen[device] = true
	}
	if len(seen) == 0 {
		return 0, fmt.Errorf("%s=%q leaves no GPU visible", key, list)
	}
	return len(seen), nil
}

func isUUID(device string) bool {
	return strings.HasPrefix(device, "GPU-") || strings.HasPrefix(device, "MIG-")
}

// NamesOwnGPUs reports whether a KEY=VALUE chooses devices by names that mean nothing on another host.
func NamesOwnGPUs(variable string) bool {
	key, list, _ := strings.Cut(variable, "=")
	return strings.HasSuffix(key, "_VISIBLE_DEVICES") && isUUID(list)
}

func numberedDevices(fsys fs.FS, prefix string) (devices []string) {
	entries, _ := fs.ReadDir(fsys, "dev")
	for _, entry := range entries {
		number, ok := strings.CutPrefix(entry.Name(), prefix)
		if _, err := strconv.ParseUint(number, 10, 16); ok && err == nil {
			devices = append(devices, "dev/"+entry.Name())
		}
	}
	return devices
}

// amdDevices lists the render devices of the compute driver's nodes: a container sees all the nodes, CPUs among
// them, but only its own devices.
func amdDevices(fsys fs.FS) (devices []string) {
	nodes, _ := fs.Glob(fsys, "sys/class/kfd/kfd/topology/nodes/*/properties")
	for _, node := range nodes {
		for line := range strings.SplitSeq(read(fsys, node), "\n") {
			if minor, ok := strings.CutPrefix(line, "drm_render_minor "); ok {
				if _, err := fs.Stat(fsys, "dev/dri/renderD"+minor); err == nil {
					devices = append(devices, "dev/dri/renderD"+minor)
				}
			}
		}
	}
	return devices
}
