package host

import (
	"slices"
	"testing"
)

func FuzzCgroups(f *testing.F) {
	f.Add("0::/a", "1 0 0:1 / /cg rw - cgroup2 none rw", "250000 100000", "oom_kill 3")
	f.Add("3:cpu,memory:/a", "2 0 0:2 /a /cg/a rw - cgroup none rw,cpu,memory", "-1", "oom_kill 4")
	f.Add("0::/../a", `1 0 0:1 /.. c\040g rw - cgroup2 none rw`, "max 0", "")
	f.Fuzz(func(t *testing.T, groups, mounts, quota, events string) {
		fsys := files("proc/self/cgroup", groups, "proc/self/mountinfo", mounts,
			"cg/a/cpu.max", quota, "cg/a/cpu.cfs_quota_us", quota, "cg/a/cpu.cfs_period_us", "100000",
			"cg/a/memory.events", events, "cg/a/memory.oom_control", events)
		if cpus, kills := withinQuota(fsys, 8), oomKills(fsys); cpus < 1 || cpus > 8 || kills != 0 && events == "" {
			t.Errorf("%d of 8 CPUs, and %d kills", cpus, kills)
		}
	})
}

// FuzzTopology checks that whatever sysfs says, ranks are bound to CPUs that are allowed, and each to some.
func FuzzTopology(f *testing.F) {
	f.Add("0-1", "0-2,8", "3-5", "0,4", uint8(2))
	f.Add("0,0", "5-0", "0-99999", "", uint8(7))
	f.Fuzz(func(t *testing.T, online, first, second, siblings string, ranks uint8) {
		const system = "sys/devices/system/"
		fsys := files(system+"node/online", online, system+"node/node0/cpulist", first, system+"node/node1/cpulist", second,
			system+"cpu/cpu0/topology/thread_siblings_list", siblings)
		allowed, count := []int{0, 1, 3, 4, 5}, int(ranks%8)+1
		for _, policy := range []string{"cores", "numa"} {
			sets, err := bind(fsys, allowed, []GPU{{Node: 1}, {Node: 0}, {Node: 1}}, policy, count)
			if err == nil && (len(sets) != count || slices.ContainsFunc(sets, func(set []int) bool {
				return len(set) == 0 || slices.ContainsFunc(set, func(cpu int) bool { return !slices.Contains(allowed, cpu) })
			})) {
				t.Errorf("%s for %d ranks gave %v", policy, count, sets)
			}
		}
	})
}
