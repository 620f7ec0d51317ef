package ssh

import (
	"cmp"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/agent"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/engine"
	"github.com/muster/muster/internal/wire/proto"
)

// DefaultCommand may use the user's shared connection, but starts none: that would end with the job, and with it any
// login that had come to use it. It forwards no X11, for which every host would lock the same file in a shared home.
const DefaultCommand = "ssh -T -x -o BatchMode=yes -o ControlMaster=no"

// Run runs a job on hosts, and returns its exit status. ssh is the shell command to reach one; empty for DefaultCommand.
func Run(spec job.Spec, hosts []engine.Host, ssh string, conclude launch.Conclusion) int {
	setting, err := forwarded("SSH_", "XDG_RUNTIME_DIR=", "XDG_SESSION_", "DISPLAY=", "DBUS_", "KRB5CCNAME=")
	setting.Env = slices.DeleteFunc(setting.Env, host.NamesOwnGPUs)
	l := newLauncher(spec, setting)
	var keeper *proc.Keeper
	if err == nil {
		keeper, err = proc.NewKeeper()
	}
	if err != nil {
		l.console.Say(err.Error())
		return job.ExitInternal
	}
	shells := &shells{keeper: keeper, console: l.console, timeout: spec.NodeTimeout, slots: make(chan struct{}, maxLogins)}
	logins := make([]login, len(hosts))
	for i, h := range hosts {
		logins[i] = login{shells: shells, name: h.Name, command: agentCommand(ssh, h.Name)}
		l.add(h.Name, h.Slots, route{logins[i].connect, logins[i].explain})
	}
	done := make(chan struct{})
	go func() { defer close(done); keeper.Follow(shells.handleReport) }()

	id, v := l.run()
	// Each agent exits as soon as it is hung up on. Its ssh then ends by itself, unless the host is out of reach.
	deadline := time.Now().Add(time.Second)
	for index := range l.conns {
		logins[index].shell.await(deadline)
	}
	keeper.Finish()
	<-done
	conclude(id, v, l.console)
	return v.ExitCode
}

// forwarded is this process's folder and environment, less what belongs to this host or has these prefixes.
func forwarded(prefixes ...string) (job.Command, error) {
	env, nested := launch.Environment()
	port := environ.Get(env, "MASTER_PORT")
	env = environ.Without(env, "HOSTNAME", "HOST", "USER", "LOGNAME", "_", "SHLVL", proto.EnvJob, proto.EnvSocket)
	env = environ.Without(env, proto.NotInherited...)
	env = engine.WithoutLaunch(env)
	if !nested && port != "" {
		env = environ.With(env, "MASTER_PORT="+port)
	}
	env = slices.DeleteFunc(env, func(variable string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(variable, prefix) })
	})
	dir, err := os.Getwd()
	return job.Command{Env: env, Dir: dir}, err
}

// agentCommand starts an agent on a host: the muster at this one's path if there is one, else the one on PATH.
func agentCommand(ssh, name string) []string {
	self, _ := os.Executable()
	if here, _ := os.Hostname(); ssh == "" && (name == here || name == "localhost") {
		return []string{self, agent.Subcommand, "--greet"}
	}
	script := `[ -x "$0" ] && exec "$0" "$@"; exec muster "$@"`
	there := strings.Join([]string{"exec /bin/sh -c", quote(script), quote(self), agent.Subcommand, "--greet"}, " ")
	return []string{"/bin/sh", "-c", "exec " + cmp.Or(ssh, DefaultCommand) + ` "$@"`, "ssh", name, there}
}

// quote suits any login shell: inside single quotes, csh still expands ! and fish still reads \.
func quote(word string) string {
	return "'" + strings.NewReplacer(`'`, `'\''`, `!`, `'\!'`, `\`, `'\\'`).Replace(word) + "'"
}
