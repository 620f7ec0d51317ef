package host

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/fstest"
)

// files takes paths and contents in turn.
func files(pairs ...string) fstest.MapFS {
	fsys := fstest.MapFS{}
	for i := 0; i < len(pairs); i += 2 {
		fsys[pairs[i]] = &fstest.MapFile{Data: []byte(pairs[i+1] + "\n")}
	}
	return fsys
}

func TestCgroups(t *testing.T) {
	const groups, mounts, v2 = "proc/self/cgroup", "proc/self/mountinfo", "1 0 0:1 / /cg rw shared:1 - cgroup2 none rw"
	for name, c := range map[string]struct {
		fsys        fstest.MapFS
		cpus, kills int
	}{
		"none": {files(), 8, 0},
		"v2, limits above": {files(groups, "0::/a/b", mounts, v2, "cg/a/b/cpu.max", "max 100000",
			"cg/a/cpu.max", "250000 100000", "cg/a/memory.events", "oom 9\noom_kill 3\noom_group_kill 1"), 2, 3},
		"v2 container":     {files(groups, "0::/", mounts, v2, "cg/cpu.max", "5000 100000", "cg/memory.events", "oom_kill 1"), 1, 1},
		"outside the view": {files(groups, "0::/../x", mounts, v2, "cg/cpu.max", "1 1"), 8, 0},
		"v1 container beside v2": {files(groups, "0::/\n4:cpuset:/x\n3:cpu,cpuacct:/docker/c\n2:memory:/docker/c",
			mounts, v2+"\n2 0 0:2 /docker/c /v1/cpu rw - cgroup none rw,cpu,cpuacct\n3 0 0:3 /docker/c /v1/m\\040m rw - cgroup none rw,memory",
			"v1/cpu/cpu.cfs_quota_us", "300000", "v1/cpu/cpu.cfs_period_us", "100000",
			"v1/m m/memory.oom_control", "oom_kill_disable 1\noom_kill 4"), 3, 4},
	} {
		if cpus, kills := withinQuota(c.fsys, 8), oomKills(c.fsys); cpus != c.cpus || kills != c.kills {
			t.Errorf("%s: %d CPUs, %d kills", name, cpus, kills)
		}
	}
}

func TestGPUs(t *testing.T) {
	nvidia := files("dev/nvidia0", "", "dev/nvidia3", "", "dev/nvidiactl", "", "dev/nvidia-uvm", "")
	ascend := files("dev/davinci0", "", "dev/davinci1", "", "dev/davinci_manager", "")
	usable := func(device string) bool { return device != "dev/nvidia7" } // another job's
	const nodes = "sys/class/kfd/kfd/topology/nodes/"
	amd := files(nodes+"0/properties", "drm_render_minor 0", nodes+"1/properties", "drm_render_minor 128",
		nodes+"2/properties", "drm_render_minor 129", "dev/dri/renderD129", "")
	for _, c := range []struct {
		fsys fstest.MapFS
		env  string
		want int
	}{
		{files(), "", 0}, {nvidia, "", 2}, {amd, "", 1}, {ascend, "", 2},
		{nvidia, "CUDA_VISIBLE_DEVICES=", 0}, {nvidia, "CUDA_VISIBLE_DEVICES=1,-1,0", 1}, {nvidia, "CUDA_VISIBLE_DEVICES=0,0", 0},
		{nvidia, "CUDA_VISIBLE_DEVICES=GPU-a,MIG-b,1", 3}, {amd, "ROCR_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=0", 0},
		{nvidia, "CUDA_VISIBLE_DEVICES=0,1,2,3", 2}, {nvidia, "CUDA_VISIBLE_DEVICES=2", 0}, {files(), "CUDA_VISIBLE_DEVICES=4,5", 2},
		{nvidia, "HIP_VISIBLE_DEVICES=0", 2}, {ascend, "CUDA_VISIBLE_DEVICES=0 ASCEND_RT_VISIBLE_DEVICES=0,1", 2},
		{files("dev/nvidia0", "", "dev/nvidia7", ""), "", 1}, {files("dev/nvidia7", ""), "", 0}, {files("dev/nvidia7", ""), "CUDA_VISIBLE_DEVICES=0", 0},
	} {
		if got, err := visibleGPUs(c.fsys, nvidiaDevices(c.fsys), usable, strings.Fields(c.env)); len(got) != c.want || (err != nil) != (got == nil) {
			t.Errorf("%q: got %v, %v; want %d", c.env, got, err, c.want)
		}
	}
}

func TestBind(t *testing.T) {
	// Two nodes of two cores of two threads, numbered as on Intel's servers.
	const sys = "sys/devices/system/"
	layout := []string{sys + "node/online", "0-1", sys + "node/node0/cpulist", "0-1,4-5", sys + "node/node1/cpulist", "2-3,6-7"}
	for cpu := range 8 {
		layout = append(layout, fmt.Sprintf(sys+"cpu/cpu%d/topology/thread_siblings_list", cpu), fmt.Sprintf("%d,%d", cpu%4, cpu%4+4))
	}
	for _, c := range []struct {
		policy, mask string
		ranks        int
		want         string
	}{
		{"cores", "0-7", 2, "[[0 1 4 5] [2 3 6 7]]"},
		{"cores", "0-7", 3, "[[0 4] [1 5] [2 3 6 7]]"},
		{"cores", "0-1,4", 3, "[[0] [4] [1]]"},
		{"cores", "0-1", 3, "[[0] [1] [0]]"},
		{"cores", "8-9", 2, "[[8] [9]]"},
		{"numa", "0-7", 1, "[[0 1 2 3 4 5 6 7]]"},
		{"numa", "1-3", 2, "[[1] [2 3]]"},
		{"numa", "0-7", 3, "[[0 4] [1 5] [2 3 6 7]]"},
		{"numa", "1-3,6-7", 5, "[[1] [2] [6] [3] [7]]"},
		{"socket", "0-7", 1, "[]"},
	} {
		if got, err := bind(files(layout...), cpuList(c.mask), nil, c.policy, c.ranks); fmt.Sprint(got) != c.want {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
}

func TestAddressOrder(t *testing.T) {
	var links []link
	for _, entry := range strings.Fields("lo=127.0.0.1 docker0=172.17.0.1 ib0=10.1.0.1 eth0=fe80::1 eth0=fd00::1 eth0=10.0.0.1") {
		name, addr, _ := strings.Cut(entry, "=")
		links = append(links, link{name, true, netip.MustParseAddr(addr)})
	}
	routes := files("proc/net/route", "ib0 0000010A 00000000 0001 0 0 0 00FFFFFF\neth0 00000000 FE00000A 0003 0 0 0 00000000")
	if got := fmt.Sprint(likeliestFirst(links, defaultRoutes(routes))); got != "[10.0.0.1 fd00::1 10.1.0.1 172.17.0.1 127.0.0.1]" {
		t.Errorf("got %s", got)
	}
}
