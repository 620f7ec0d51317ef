package host

import (
	"io/fs"
	"math"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// CPUs returns how many CPUs this process can keep busy: those in its affinity mask, or its cgroup's quota if that
// is less. It is at least 1.
func CPUs() int {
	return withinQuota(root(), runtime.NumCPU())
}

// Quota returns how many CPUs this process's cgroup may keep busy, whatever the mask: math.MaxInt if it has no limit.
func Quota() int { return withinQuota(root(), math.MaxInt) }

// withinQuota rounds a fractional quota down, as a thread more would get the whole cgroup throttled.
func withinQuota(fsys fs.FS, cpus int) int {
	dirs, v2 := cgroupDirs(fsys, "cpu")
	for _, dir := range dirs {
		var quotaText, periodText string
		if v2 {
			quotaText, periodText, _ = strings.Cut(read(fsys, dir+"/cpu.max"), " ")
		} else if v1 := read(fsys, dir+"/cpu.cfs_quota_us"); v1 != "-1" {
			quotaText = v1
			periodText = read(fsys, dir+"/cpu.cfs_period_us")
		}
		quota, _ := strconv.Atoi(quotaText)
		period, _ := strconv.Atoi(periodText)
		if quota > 0 && period > 0 {
			cpus = min(cpus, quota/period)
		}
	}
	return max(cpus, 1)
}

// OOMKills returns how many processes of this memory cgroup the kernel has killed for want of memory, or 0 if
// that cannot be read.
func OOMKills() int { return oomKills(root()) }

func oomKills(fsys fs.FS) int {
	dirs, v2 := cgroupDirs(fsys, "memory")
	file := "/memory.oom_control"
	if v2 {
		file = "/memory.events"
	}
	// In version 2 a cgroup without the memory controller is counted in its nearest ancestor that has it.
	for _, dir := range dirs {
		if kills, err := strconv.Atoi(field(read(fsys, dir+file), "oom_kill ")); err == nil {
			return kills
		}
	}
	return 0
}

// OOMGroup reports whether the kernel, when it kills one process of this cgroup for want of memory, kills them all,
// muster included. Kubernetes asks for that on a container, and Slurm may on a step, which is above the task.
func OOMGroup() bool { return oomGroup(root()) }

func oomGroup(fsys fs.FS) bool {
	dirs, _ := cgroupDirs(fsys, "memory")
	return slices.ContainsFunc(dirs, func(dir string) bool { return read(fsys, dir+"/memory.oom.group") == "1" })
}

// MemoryUse returns the use and the limit, in bytes, of whichever of this process's cgroup and its ancestors is
// nearest to its limit. Cached files are left out, as the kernel drops them first. It is 0 and 0 without a limit, and
// under version 1.
func MemoryUse() (used, limit int64) { return memoryUse(root()) }

func memoryUse(fsys fs.FS) (used, limit int64) {
	dirs, _ := cgroupDirs(fsys, "memory")
	for _, dir := range dirs {
		most, err := strconv.ParseInt(read(fsys, dir+"/memory.max"), 10, 64)
		if err != nil {
			continue
		}
		stat := read(fsys, dir+"/memory.stat")
		private, _ := strconv.ParseInt(field(stat, "anon "), 10, 64)
		shared, _ := strconv.ParseInt(field(stat, "shmem "), 10, 64)
		if limit == 0 || most-private-shared < limit-used {
			used, limit = private+shared, most
		}
	}
	return used, limit
}

// cgroupDirs returns the folder of this process's cgroup for a controller, then those of its visible ancestors.
func cgroupDirs(fsys fs.FS, controller string) (dirs []string, v2 bool) {
	group, v2 := cgroupOf(read(fsys, "proc/self/cgroup"), controller)
	if group == "" {
		return nil, false
	}
	for line := range strings.Lines(read(fsys, "proc/self/mountinfo")) {
		// ID PARENT DEVICE ROOT POINT OPTIONS... - TYPE SOURCE OPTIONS
		before, after, _ := strings.Cut(line, " - ")
		if !strings.HasPrefix(after, "cgroup") {
			continue
		}
		mount, filesystem := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(filesystem) < 3 || v2 != (filesystem[0] == "cgroup2") || !v2 && !listed(controller, filesystem[2]) {
			continue
		}
		// A container is often given only its own part of the tree.
		unescape := strings.NewReplacer(`\040`, " ", `\134`, `\`).Replace
		top, point := strings.TrimSuffix(unescape(mount[3]), "/"), unescape(mount[4])
		below, inside := strings.CutPrefix(group+"/", top+"/")
		if !inside || strings.HasPrefix(below, "../") {
			continue
		}
		// A later mount may cover an earlier one.
		dirs = dirs[:0]
		for below = path.Clean("/" + below); below != "/"; below = path.Dir(below) {
			dirs = append(dirs, path.Join(point, below)[1:])
		}
		dirs = append(dirs, path.Clean(point)[1:])
	}
	return dirs, v2
}

// cgroupOf reads /proc/self/cgroup. Where both versions are mounted, a controller that version 1 lists is there.
func cgroupOf(memberships, controller string) (group string, v2 bool) {
	for line := range strings.SplitSeq(memberships, "\n") {
		switch fields := strings.SplitN(line, ":", 3); {
		case len(fields) < 3:
		case listed(controller, fields[1]):
			return fields[2], false
		case fields[1] == "":
			group = fields[2]
		}
	}
	return group, true
}

func listed(word, list string) bool {
	return slices.Contains(strings.Split(list, ","), word)
}
