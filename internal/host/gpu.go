package host

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/host/environ"
)

// A GPU is an accelerator of NVIDIA, AMD or Ascend.
type GPU struct {
	Address string // on the PCI bus, as in 0000:dc:00.0; empty if unknown
	Node    int    // the NUMA node that it is attached to, or -1 if unknown

	file, uuid, model string
}

// VisibleGPUs lists the accelerators that a program with this environment can use, in the order in which it numbers
// them. Having none is an error, which says why.
func VisibleGPUs(env []string) ([]GPU, error) {
	return visibleGPUs(root(), nvidiaDevices(root()), mayUse, env)
}

// GPUs counts the VisibleGPUs. It asks nothing of NVIDIA's driver, which a faulty GPU can keep from answering.
func GPUs(env []string) (int, error) {
	visible, err := visibleGPUs(root(), numberedDevices(root(), "nvidia"), mayUse, env)
	return len(visible), err
}

// NPUs counts Ascend's devices alone.
func NPUs(env []string) (int, error) {
	visible, err := firstVisible([]vendor{ascend(root())}, mayUse, env)
	return len(visible), err
}

// UncountedAccelerator returns the file of a device that ranks may compute on, but that muster cannot count, or "".
func UncountedAccelerator() string { return uncountedAccelerator(root(), mayUse) }

func uncountedAccelerator(fsys fs.FS, usable func(device string) bool) string {
	var devices []string
	// WSL, Gaudi, TPU, Trainium, Moore Threads, Cambricon and Kunlun.
	for _, pattern := range []string{"dxg", "accel/accel_controlD*", "accel[0-9]*", "neuron[0-9]*", "mtgpu*", "cambricon_dev*", "xpu[0-9]*"} {
		found, _ := fs.Glob(fsys, "dev/"+pattern)
		devices = append(devices, found...)
	}
	renderers, _ := fs.Glob(fsys, "dev/dri/renderD*")
	for _, device := range renderers {
		// Intel's cards may have several devices each. The graphics in its processors are always at one address.
		about := read(fsys, "sys/class/drm/"+path.Base(device)+"/device/uevent")
		if strings.HasPrefix(field(about, "PCI_ID="), "8086:") && field(about, "PCI_SLOT_NAME=") != "0000:00:02.0" {
			devices = append(devices, device)
		}
	}
	if i := slices.IndexFunc(devices, usable); i >= 0 {
		return "/" + devices[i]
	}
	return ""
}

// A cgroup that confines a job to its own GPUs leaves the others in /dev. access(2) heeds it, and wakes no driver.
func mayUse(device string) bool { return unix.Access("/"+device, unix.R_OK|unix.W_OK) == nil }

// A vendor is one kind of accelerator.
type vendor struct {
	devices []GPU
	// Each filter chooses among the devices that the one before has left, by the first of its variables that is set.
	filters [][]string
}

func visibleGPUs(fsys fs.FS, nvidia []GPU, usable func(device string) bool, env []string) ([]GPU, error) {
	return firstVisible([]vendor{
		{nvidia, [][]string{{"CUDA_VISIBLE_DEVICES"}}},
		{amdDevices(fsys), [][]string{{"ROCR_VISIBLE_DEVICES"}, {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}}},
		ascend(fsys),
	}, usable, env)
}

func ascend(fsys fs.FS) vendor {
	return vendor{numberedDevices(fsys, "davinci"), [][]string{{"ASCEND_RT_VISIBLE_DEVICES"}}}
}

// firstVisible returns the devices of the first vendor whose variables choose some, or else of the first that has any.
func firstVisible(vendors []vendor, usable func(device string) bool, env []string) ([]GPU, error) {
	// Without any device files, as under WSL or before a driver's first use, a variable is taken at its word.
	blind := !slices.ContainsFunc(vendors, func(v vendor) bool { return len(v.devices) > 0 })
	var unchosen []GPU
	for _, v := range vendors {
		devices := slices.DeleteFunc(v.devices, func(gpu GPU) bool { return !usable(gpu.file) })
		if len(devices) == 0 && !blind {
			continue
		}
		// CUDA puts the fastest model first unless told otherwise, and only its library knows which that is.
		order, _ := environ.Lookup(env, "CUDA_DEVICE_ORDER")
		ordered := order == "PCI_BUS_ID" || !slices.ContainsFunc(devices, func(gpu GPU) bool { return gpu.model != devices[0].model })
		chosen := false
		for _, keys := range v.filters {
			for _, key := range keys {
				if list, set := environ.Lookup(env, key); set {
					var err error
					if devices, err = choose(devices, ordered, key, list); err != nil {
						return nil, err
					}
					chosen = true
					break
				}
			}
		}
		switch {
		case chosen:
			return devices, nil
		case unchosen == nil && ordered:
			unchosen = devices
		case unchosen == nil:
			unchosen = slices.Repeat([]GPU{anyOf(devices)}, len(devices))
		}
	}
	switch {
	case len(unchosen) > 0:
		return unchosen, nil
	case blind:
		return nil, errors.New("no GPU found: /dev has none of NVIDIA, AMD or Ascend, and CUDA_VISIBLE_DEVICES is not set")
	}
	return nil, errors.New("this process may use none of the GPUs in /dev: ask the scheduler for some, or check their permissions")
}

// choose follows CUDA: the list ends at the first entry that is no device, and a repeat spoils all of it. With no
// devices to choose from, any index is believed.
func choose(devices []GPU, ordered bool, key, list string) (chosen []GPU, _ error) {
	seen := make(map[string]bool)
	for name := range strings.SplitSeq(list, ",") {
		name = strings.TrimSpace(name)
		index, err := strconv.Atoi(name)
		if isUUID(name) { // which may be cut short
			index = slices.IndexFunc(devices, func(gpu GPU) bool { return strings.HasPrefix(gpu.uuid, name) })
		} else if err != nil || index < 0 || index >= cmp.Or(len(devices), math.MaxInt) {
			break
		}
		if seen[name] {
			return nil, fmt.Errorf("%s=%q names device %s twice", key, list, name)
		}
		seen[name] = true
		if index >= 0 && len(devices) > 0 && (ordered || isUUID(name)) {
			chosen = append(chosen, devices[index])
		} else {
			chosen = append(chosen, anyOf(devices))
		}
	}
	if len(chosen) == 0 {
		return nil, fmt.Errorf("%s=%q leaves no GPU visible", key, list)
	}
	return chosen, nil
}

// anyOf is what is known of a GPU that may be any of these, or a part of one.
func anyOf(devices []GPU) GPU {
	if len(devices) == 0 || slices.ContainsFunc(devices, func(gpu GPU) bool { return gpu.Node != devices[0].Node }) {
		return GPU{Node: -1}
	}
	return GPU{Node: devices[0].Node}
}

func isUUID(device string) bool {
	return strings.HasPrefix(device, "GPU-") || strings.HasPrefix(device, "MIG-")
}

// NamesOwnGPUs reports whether a KEY=VALUE chooses devices by names that mean nothing on another host.
func NamesOwnGPUs(variable string) bool {
	key, list, _ := strings.Cut(variable, "=")
	return strings.HasSuffix(key, "_VISIBLE_DEVICES") && isUUID(list)
}

func numberedDevices(fsys fs.FS, prefix string) (devices []GPU) {
	entries, _ := fs.ReadDir(fsys, "dev")
	for _, entry := range entries {
		number, ok := strings.CutPrefix(entry.Name(), prefix)
		if _, err := strconv.ParseUint(number, 10, 16); ok && err == nil {
			devices = append(devices, GPU{file: "dev/" + entry.Name(), Node: -1})
		}
	}
	return devices
}

// nvidiaDevices are in the order of their addresses, as CUDA numbers alike GPUs. That of their files often differs.
func nvidiaDevices(fsys fs.FS) []GPU {
	devices := numberedDevices(fsys, "nvidia")
	reports, _ := fs.Glob(fsys, "proc/driver/nvidia/gpus/*/information")
	for _, report := range reports {
		text, address := read(fsys, report), path.Base(path.Dir(report))
		file := "dev/nvidia" + field(text, "Device Minor:")
		if i := slices.IndexFunc(devices, func(gpu GPU) bool { return gpu.file == file }); i >= 0 {
			devices[i] = GPU{address, numaNode(fsys, address), file, field(text, "GPU UUID:"), field(text, "Model:")}
		}
	}
	slices.SortStableFunc(devices, func(a, b GPU) int { return cmp.Compare(a.Address, b.Address) })
	return devices
}

// amdDevices lists the render devices of the compute driver's nodes: a container sees all the nodes, CPUs among
// them, but only its own devices.
func amdDevices(fsys fs.FS) (devices []GPU) {
	nodes, _ := fs.Glob(fsys, "sys/class/kfd/kfd/topology/nodes/*/properties")
	slices.SortStableFunc(nodes, func(a, b string) int { return len(a) - len(b) }) // 9 before 10
	for _, node := range nodes {
		text := read(fsys, node)
		gpu := GPU{file: "dev/dri/renderD" + field(text, "drm_render_minor "), Node: -1}
		if _, err := fs.Stat(fsys, gpu.file); err != nil {
			continue
		}
		domain, _ := strconv.Atoi(field(text, "domain "))
		if location, err := strconv.Atoi(field(text, "location_id ")); err == nil { // its low bits number a partition
			gpu.Address = fmt.Sprintf("%04x:%02x:%02x.0", domain, location>>8, location>>3&0x1f)
			gpu.Node = numaNode(fsys, gpu.Address)
		}
		devices = append(devices, gpu)
	}
	return devices
}

// numaNode is the node of a PCI device. The kernel says -1 where the firmware names none, which on a host with one
// node can only be that one.
func numaNode(fsys fs.FS, address string) int {
	if node, err := strconv.Atoi(read(fsys, "sys/bus/pci/devices/"+address+"/numa_node")); err == nil && node >= 0 {
		return node
	}
	if len(cpuList(read(fsys, "sys/devices/system/node/online"))) <= 1 {
		return 0
	}
	return -1
}
