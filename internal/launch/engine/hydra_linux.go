package engine

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// hydraLaunch names a launch of MPICH's mpiexec without speaking on its PMI connection, or returns "". No variable
// does, but the proxy at the other end has mpiexec's address among its arguments, the same on every host.
func hydraLaunch(pmiFD int) string {
	proxy, err := unix.GetsockoptUcred(pmiFD, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return ""
	}
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", proxy.Pid))
	args, name := strings.Split(string(line), "\x00"), "hydra"
	for _, flag := range []string{"--control-port", "--pgid"} {
		i := slices.Index(args, flag)
		if i < 0 || i+1 == len(args) {
			return ""
		}
		name += "-" + args[i+1]
	}
	return name
}
