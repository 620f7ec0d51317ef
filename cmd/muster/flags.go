package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/engine"
	"github.com/muster/muster/internal/launch/ssh"
	"github.com/muster/muster/internal/wire/proto"
)

// jobFlags fills in a job's description from the command line.
type jobFlags struct {
	job.Spec
	hosts     []engine.Host
	ssh       string
	secret    []byte
	httpPort  int
	described []describedRole // by --role
}

// value is a flag that parses its own text.
type value struct {
	kind, text string
	parse      func(string) error
}

func (v *value) String() string { return v.text }
func (v *value) Type() string   { return v.kind }
func (v *value) Set(text string) error {
	v.text = text
	return v.parse(text)
}

func number(to *int, least, most int) *value {
	return &value{kind: "N", parse: func(text string) (err error) {
		if *to, err = strconv.Atoi(text); err != nil || *to < least || *to > most {
			return fmt.Errorf("give a number from %d to %d", least, most)
		}
		return nil
	}}
}

// duration takes a number of seconds too.
func duration(to *time.Duration, least time.Duration) *value {
	v := &value{kind: "D", parse: func(text string) (err error) {
		if *to, err = time.ParseDuration(text); err != nil {
			*to, err = time.ParseDuration(strings.TrimPrefix(text, "+") + "s")
			if strings.ContainsFunc(text, func(r rune) bool { return r > '9' }) || err != nil {
				return errors.New("give a duration such as 30s, 1.5m or 2h")
			}
		}
		if *to < least {
			return fmt.Errorf("give at least %s", least)
		}
		return nil
	}}
	if *to != 0 {
		v.text = to.String()
	}
	return v
}

func oneOf(to *string, choices ...string) *value {
	return &value{kind: strings.Join(choices, "|"), text: *to, parse: func(text string) error {
		*to = text
		if !slices.Contains(choices, text) {
			return errors.New("give one of " + strings.Join(choices, ", "))
		}
		return nil
	}}
}

func text(to *string, kind string) *value {
	return &value{kind: kind, parse: func(text string) error {
		*to = text
		if text == "" {
			return errors.New("it is empty")
		}
		return nil
	}}
}

// placementFlags say how many ranks there are, and where.
func (f *jobFlags) placementFlags(command *cobra.Command) {
	flags := command.Flags()
	flags.VarP(number(&f.Gang().Ranks, 1, job.MaxRanks), "ranks", "n", "ranks in the whole job (default one for each agent)")
	flags.Var(text(&f.PerNode, "K|gpu|cpu"), "per-node", "ranks on each machine, in place of -n")
	flags.Var(&value{kind: "LIST", parse: f.parseHosts}, "hosts", "start the agents over ssh, as in a,n[01-04]:8")
	flags.Var(&value{kind: "FILE", parse: f.readHostfile}, "hostfile", "the same, from a file of Open MPI's or MPICH's kind")
	flags.Var(text(&f.ssh, "CMD"), "ssh", "the command that reaches a host (default "+ssh.DefaultCommand+")")
	flags.Var(number(&f.Nodes, 1, job.MaxNodes), "nodes", "the number of agents, when they are started by hand")
	flags.Var(number(&f.NodeRank, 0, job.MaxNodes-1), "node-rank", "which of them this is")
	flags.Var(&value{kind: "HOST:PORT", parse: f.parseLeader}, "leader", "where node 0 listens")
	flags.Var(&value{kind: "FILE", parse: f.readSecret}, "secret-file", "holds the agents' secret (default $"+proto.EnvSecret+")")
	flags.Var(&value{kind: "A-B", parse: f.parsePorts}, "port-range", "listen only on these ports")
	flags.Var(&value{kind: "CIDR", parse: f.parseAllow}, "allow", "more addresses that count as the gang's; may be repeated")
	flags.Var(duration(&f.StartTimeout, time.Millisecond), "start-timeout", "how long agents may take to join, and workers to start")
	flags.Var(duration(&f.NodeTimeout, 100*time.Millisecond), "node-timeout", "how long an agent may be silent before it counts as lost")
	flags.Var(number(&f.Spares, 0, job.MaxNodes-1), "spares", "the last agents, which get no ranks until another is lost or fails its check")
	flags.Var(duration(&f.ReplaceTimeout, 0), "replace-timeout", "how long to wait for an agent in place of a lost one, if no spare is free")
	flags.Var(text(&f.Check, "CMD"), "check", "a shell command that each machine must pass before each attempt")
}

// rankFlags say how the ranks run.
func (f *jobFlags) rankFlags(command *cobra.Command) {
	flags := command.Flags()
	flags.SetInterspersed(false)
	flags.SortFlags = false
	flags.Var(&value{kind: "NAME", parse: f.parseName}, "name", "a name for status, stop and Pool(job=)")
	flags.Var(&value{kind: "LIST", parse: f.parseFrameworks}, "framework", "also prepare for "+strings.Join(framework.Optional(), ", "))
	flags.Var(&value{kind: "agent|rank0", text: "agent", parse: f.parseTorchStore}, "torch-store", "who hosts torch's store")
	flags.Var(duration(&f.Grace, 0), "grace", "time until SIGKILL, after a signal to muster")
	flags.Var(duration(&f.FailGrace, 0), "fail-grace", "time until SIGKILL, after a rank has failed")
	flags.Var(duration(&f.HangTimeout, time.Second), "hang-timeout", "end a job that makes no progress for this long (default never)")
	flags.BoolVar(&f.NoInspect, "no-inspect", false, "put no hook into Python ranks")
	flags.Var(number(&f.Gang().MaxRestarts, 0, 1<<30), "max-restarts", "new attempts after a failure, for each role that runs a program")
	flags.Var(oneOf(&f.Label, "auto", "always", "never"), "label", "begin lines with their rank; auto labels stdout only on a terminal")
	flags.Var(&value{kind: "RANKS", parse: f.parseShow}, "show", "whose output is shown, as in 0,2-3 or trainer:0 (default all)")
	flags.Var(text(&f.LogDir, "DIR"), "log-dir", "keep all output in DIR/JOB/attempt-N/rank-R.log")
	flags.Var(&value{kind: "RANK|none", parse: f.parseStdin}, "stdin", "who reads stdin (default the driver, else rank 0)")
	flags.Var(oneOf(&f.Bind, "none", "cores", "numa"), "bind", "pin each rank to its share of the CPUs")
	flags.BoolVar(&f.Warm, "warm", false, "fork Python ranks from a parent that has done their imports (or $"+proto.EnvWarm+"=1)")
	flags.Var(text(&f.Report, "FILE"), "report", "write the verdict as JSON")
	flags.Var(text(&f.Trace, "FILE"), "trace", "write a timeline that Perfetto opens")
	flags.Var(&value{kind: "[HOST]:PORT", parse: f.parseHTTP}, "http", "serve /livez, /healthz, /readyz and /metrics")
}

func (f *jobFlags) parseHosts(list string) (err error) {
	f.hosts, err = engine.ParseHosts(list)
	return err
}

func (f *jobFlags) readHostfile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	f.hosts, err = engine.ParseHostfile(file)
	return err
}

func (f *jobFlags) parseLeader(address string) error {
	f.Leader = address
	return engine.CheckAddress(address)
}

func (f *jobFlags) readSecret(path string) (err error) {
	f.secret, err = launch.ReadSecret(path)
	return err
}

func (f *jobFlags) parsePorts(text string) error {
	first, last, _ := strings.Cut(text, "-")
	if number(&f.Ports.First, 1, 65535).Set(first) != nil || number(&f.Ports.Last, f.Ports.First, 65535).Set(last) != nil {
		return errors.New("give a rising range of ports, such as 20000-20100")
	}
	return nil
}

func (f *jobFlags) parseAllow(list string) error {
	for text := range strings.SplitSeq(list, ",") {
		prefix, err := netip.ParsePrefix(text)
		if addr, addrErr := netip.ParseAddr(text); addrErr == nil {
			prefix, err = addr.Prefix(addr.BitLen())
		}
		if err != nil {
			return errors.New("give an address or a network, such as 10.1.0.0/16")
		}
		f.Allow = append(f.Allow, prefix)
	}
	return nil
}

func (f *jobFlags) parseName(name string) error {
	f.Name = name
	if name == "" || len(name) > 128 || printable.Line(name) != name || name[0] == '-' {
		return errors.New("give up to 128 printable characters, the first of which is no dash")
	}
	return nil
}

func (f *jobFlags) parseFrameworks(list string) error {
	for name := range strings.SplitSeq(list, ",") {
		if !slices.Contains(framework.Optional(), name) {
			return fmt.Errorf("give any of %s; PyTorch and MPICH need no flag", strings.Join(framework.Optional(), ", "))
		}
		f.Frameworks = append(f.Frameworks, name)
	}
	return nil
}

func (f *jobFlags) parseTorchStore(who string) error {
	f.Settings[framework.TorchStore] = who
	return oneOf(&who, "agent", "rank0").Set(who)
}

func (f *jobFlags) parseHTTP(addr string) error {
	f.HTTP = addr
	_, port, err := net.SplitHostPort(addr)
	if err != nil || number(&f.httpPort, 1, 65535).Set(port) != nil {
		return errors.New("give an address such as 127.0.0.1:9090, or :9090 for every interface")
	}
	return nil
}

func (f *jobFlags) parseShow(list string) (err error) {
	f.Show = map[string]job.RankSet{}
	lists, role := map[string][]string{}, ""
	for item := range strings.SplitSeq(list, ",") { // a name holds until the next
		named, ranks := job.CutRole(item)
		role = cmp.Or(named, role)
		lists[role] = append(lists[role], ranks)
	}
	for role, items := range lists {
		if f.Show[role], err = job.ParseRankSet(strings.Join(items, ",")); err != nil {
			break
		}
	}
	return err
}

func (f *jobFlags) parseStdin(who string) error {
	f.Stdin = job.Process{}
	if who == "none" {
		return nil
	}
	role, rank := job.CutRole(who)
	f.Stdin.Role = cmp.Or(role, job.GangName)
	if number(&f.Stdin.Rank, 0, job.MaxRanks-1).Set(rank) != nil {
		return errors.New("give a rank, or none")
	}
	return nil
}

// check looks at the flags together.
func (f *jobFlags) check(command *cobra.Command) error {
	given := command.Flags().Changed
	for _, pair := range [][2]string{
		{"ranks", "per-node"}, {"hosts", "hostfile"},
		{"hosts", "nodes"}, {"hosts", "node-rank"}, {"hosts", "leader"},
		{"hostfile", "nodes"}, {"hostfile", "node-rank"}, {"hostfile", "leader"},
	} {
		if given(pair[0]) && given(pair[1]) {
			return fmt.Errorf("--%s and --%s cannot be used together", pair[0], pair[1])
		}
	}
	if err := f.makeRoles(given); err != nil {
		return err
	}
	switch {
	case given("ssh") && f.hosts == nil:
		return errors.New("--ssh needs --hosts or --hostfile")
	case given("node-rank") && !given("nodes"):
		return errors.New("--node-rank needs --nodes")
	case given("node-rank") && f.NodeRank >= f.Nodes:
		return fmt.Errorf("--node-rank %d: with --nodes %d, the last is %d", f.NodeRank, f.Nodes, f.Nodes-1)
	case f.Ranks() > 0:
		if err := f.CheckRanks(f.Ranks()); err != nil {
			return err
		}
	}
	return cmp.Or(checkWritable("--report", f.Report), checkWritable("--trace", f.Trace))
}

// checkWritable finds out now, and not when a long job has ended. It leaves nothing behind.
func checkWritable(flag, path string) error {
	if path == "" {
		return nil
	}
	_, statErr := os.Lstat(path)
	if statErr == nil {
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() && !info.IsDir() {
			return nil // opening a pipe would wait for its reader
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	file.Close()
	if statErr != nil {
		os.Remove(path)
	}
	return nil
}
