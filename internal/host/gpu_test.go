package host

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"
)

// server has two sockets of two NUMA nodes. Node n has the cores 3n to 3n+2, of which the first has an L3 cache to
// itself, and core c has the threads c and c+12. Its GPUs are on these nodes, and their files are numbered backwards.
func server(gpuNodes ...int) fstest.MapFS {
	const sys = "sys/devices/system/"
	pairs := []string{sys + "node/online", "0-3"}
	for n := range 4 {
		pairs = append(pairs, fmt.Sprintf(sys+"node/node%d/cpulist", n), fmt.Sprintf("%d-%d,%d-%d", 3*n, 3*n+2, 3*n+12, 3*n+14))
	}
	for cpu := range 24 {
		dir, c := fmt.Sprintf(sys+"cpu/cpu%d/", cpu), cpu%12
		threads := fmt.Sprintf("%d,%d", c, c+12)
		l3 := threads
		if first := c/3*3 + 1; c >= first {
			l3 = fmt.Sprintf("%d-%d,%d-%d", first, first+1, first+12, first+13)
		}
		pairs = append(pairs, dir+"topology/thread_siblings_list", threads, dir+"topology/physical_package_id", fmt.Sprint(c/6),
			dir+"cache/index0/level", "1", dir+"cache/index0/type", "Data", dir+"cache/index0/shared_cpu_list", threads,
			dir+"cache/index3/level", "3", dir+"cache/index3/type", "Unified", dir+"cache/index3/shared_cpu_list", l3)
	}
	for i, node := range gpuNodes {
		address, minor := fmt.Sprintf("0000:%02x:00.0", 0x18+0x30*i), len(gpuNodes)-1-i
		pairs = append(pairs, fmt.Sprint("dev/nvidia", minor), "", "sys/bus/pci/devices/"+address+"/numa_node", fmt.Sprint(node),
			"proc/driver/nvidia/gpus/"+address+"/information",
			fmt.Sprintf("Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-%d0ab-cd\nBus Location: \t %s\nDevice Minor: \t %d", i, address, minor))
	}
	return files(pairs...)
}

func TestNodesOfGPUs(t *testing.T) {
	mixed := server(0, 1, 2)
	report := mixed["proc/driver/nvidia/gpus/0000:48:00.0/information"]
	report.Data = []byte(strings.Replace(string(report.Data), "H100", "T400", 1))
	oneNode := server(-1)
	oneNode["sys/devices/system/node/online"].Data = []byte("0\n")
	const kfd = "sys/class/kfd/kfd/topology/nodes/"
	amd := files(kfd+"9/properties", "location_id 49408\ndomain 1\ndrm_render_minor 128", "dev/dri/renderD128", "",
		kfd+"10/properties", "location_id 1281\ndomain 0\ndrm_render_minor 129", "dev/dri/renderD129", "",
		"sys/bus/pci/devices/0001:c1:00.0/numa_node", "3", "sys/bus/pci/devices/0000:05:00.0/numa_node", "1")
	for _, c := range []struct {
		fsys            fstest.MapFS
		env, deny, want string
	}{
		{server(0, 1, 2), "", "", "[0 1 2]"},
		{server(0, 1, 2), "CUDA_VISIBLE_DEVICES=2,0", "", "[2 0]"},
		{server(0, 1, 2), "CUDA_VISIBLE_DEVICES=0,1", "dev/nvidia2", "[1 2]"}, // as Slurm confines and renumbers
		{server(0, 1, 2), "CUDA_VISIBLE_DEVICES=GPU-20,GPU-10ab-cd,MIG-7", "", "[2 1 -1]"},
		{server(2, 2), "CUDA_VISIBLE_DEVICES=MIG-7", "", "[2]"},
		{server(-1), "", "", "[-1]"},
		{oneNode, "", "", "[0]"},
		{mixed, "", "", "[-1 -1 -1]"},
		{mixed, "CUDA_VISIBLE_DEVICES=0,GPU-2", "", "[-1 2]"},
		{mixed, "CUDA_DEVICE_ORDER=PCI_BUS_ID", "", "[0 1 2]"},
		{amd, "", "", "[3 1]"},
		{amd, "ROCR_VISIBLE_DEVICES=1,0 HIP_VISIBLE_DEVICES=1", "", "[3]"},
		{files(), "CUDA_VISIBLE_DEVICES=4,5", "", "[-1 -1]"},
	} {
		gpus, err := visibleGPUs(c.fsys, nvidiaDevices(c.fsys), func(device string) bool { return device != c.deny }, strings.Fields(c.env))
		var nodes []int
		for _, gpu := range gpus {
			nodes = append(nodes, gpu.Node)
		}
		if fmt.Sprint(nodes) != c.want {
			t.Errorf("%q: got %v, %v; want %s", c.env, gpus, err, c.want)
		}
	}
}

func TestBindNearGPUs(t *testing.T) {
	fsys := server(3, 3, 1, 0)
	gpus, _ := visibleGPUs(fsys, nvidiaDevices(fsys), func(string) bool { return true }, nil)
	for _, c := range []struct {
		policy, mask string
		ranks        int
		want         string
	}{
		{"numa", "0-23", 3, "[[9 21] [10 11 22 23] [3 4 5 15 16 17]]"},
		{"cores", "0-11", 4, "[[9] [10 11] [3 4 5] [0 1 2]]"},
		{"cores", "0-3", 2, "[[0 1] [2 3]]"},
		{"cores", "0-1,9", 2, "[[0] [1 9]]"},
		{"cores", "0,9", 1, "[[0 9]]"},
		{"cores", "0,3,9-11", 5, "[[0] [3] [9] [10] [11]]"},
		{"node", "0-11", 3, "[[9 10 11] [9 10 11] [3 4 5]]"},
		{"socket", "2-10", 3, "[[6 7 8 9 10] [6 7 8 9 10] [2 3 4 5]]"},
		{"exclusive", "0-23", 1, "[[9 10 21 22]]"},
		{"exclusive", "0-11", 3, "[[9 10] [11] [3 4 5]]"},
		{"core-complex", "0-23", 3, "[[10 11 22 23] [9 21] [4 5 16 17]]"},
		{"core-complex", "10-11", 2, "[[10 11] [10 11]]"},
		{"node", "0-5", 1, "GPU 0 is on NUMA node 3, where this process may use no CPU"},
		{"node", "0-23", 5, "local rank 4 has no GPU to be near"},
		{"exclusive", "9,21", 1, "NUMA node 3 has 2 GPUs, but this process may use only 1 of its cores"},
	} {
		policy := bindAsTorch
		if c.policy == "numa" || c.policy == "cores" {
			policy = bind
		}
		if got, err := policy(fsys, cpuList(c.mask), gpus, c.policy, c.ranks); fmt.Sprint(got) != c.want && fmt.Sprint(err) != c.want {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
}

func TestUncountedAccelerators(t *testing.T) {
	card := func(id, slot string) fstest.MapFS {
		return files("dev/dri/renderD128", "", "sys/class/drm/renderD128/device/uevent", "DRIVER=xe\nPCI_ID="+id+"\nPCI_SLOT_NAME="+slot)
	}
	for _, c := range []struct {
		fsys fstest.MapFS
		want string
	}{
		{files("dev/null", ""), ""}, {files("dev/dxg", ""), "/dev/dxg"}, {files("dev/neuron7", ""), ""},
		{card("8086:0BD5", "0000:3a:00.0"), "/dev/dri/renderD128"}, {card("8086:7D55", "0000:00:02.0"), ""}, {card("1AF4:1050", "0000:00:03.0"), ""},
	} {
		if got := uncountedAccelerator(c.fsys, func(device string) bool { return device != "dev/neuron7" }); got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestEnroot(t *testing.T) {
	for mount, want := range map[string]bool{
		"/data/pyxis_7.0 / rw - xfs /dev/md0 rw": true, "/ / rw - fuse.fuse-overlayfs fuse-overlayfs rw": true,
		"/data/pyxis_7.0 / rw - lustre mds:/fs rw": false, "/ / rw - ext4 /dev/sda1 rw": false, "/pyxis_7.0 /mnt rw - xfs /dev/md0 rw": false,
	} {
		if isEnroot(files("proc/self/mountinfo", "9 1 8:1 "+mount)) != want {
			t.Errorf("%s: got %v", mount, !want)
		}
	}
}

func TestMemoryUseIsThatOfTheFullestCgroup(t *testing.T) {
	fsys := files("proc/self/cgroup", "0::/job/step/task", "proc/self/mountinfo", "1 0 0:1 / /cg rw - cgroup2 none rw",
		"cg/job/step/task/memory.max", "max", "cg/job/step/task/memory.stat", "anon 10",
		"cg/job/step/memory.max", "100", "cg/job/step/memory.stat", "anon 20\nfile 80\nshmem 5",
		"cg/job/memory.max", "200", "cg/job/memory.stat", "anon 150\nfile 50\nshmem 30\nanon_thp 99")
	if used, limit := memoryUse(fsys); used != 180 || limit != 200 {
		t.Errorf("got %d of %d", used, limit)
	}
}

func TestOOMGroup(t *testing.T) {
	for folder, want := range map[string]bool{"cg/step/task": true, "cg/step": true, "cg": true, "cg/other": false} {
		fsys := files("proc/self/cgroup", "0::/step/task", "proc/self/mountinfo", "1 0 0:1 / /cg rw - cgroup2 none rw",
			"cg/step/task/memory.oom.group", "0", folder+"/memory.oom.group", "1")
		if oomGroup(fsys) != want {
			t.Errorf("set on %s: got %v", folder, !want)
		}
	}
}
