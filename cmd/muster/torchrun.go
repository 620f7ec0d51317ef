package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
)

// torchrunFlags is torchrun's command line, on its way to a job's description.
type torchrunFlags struct {
	jobFlags
	leastNodes, mostNodes int

	backend, endpoint string
	runID, role       string
	prefixTemplate    string
	storePort         int
	masterAddr        string
	masterPort        int
	nodeRank          int
	isHost            *bool

	standalone, module, noPython, runPath bool
}

func torchrunCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "torchrun [flags] SCRIPT [ARGS]",
		Short: "Run a job that is described by torchrun's arguments",
		Long: "Run a job that is described by torchrun's arguments. As there, a flag may be spelled with underscores " +
			"or cut short, and the variable PET_FLAG_NAME replaces its default.",
		Example: "  muster torchrun --nproc-per-node 8 train.py\n" +
			"  muster torchrun --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint n1 --rdzv-id 7 --max-restarts 3 train.py",
	}
	f := newTorchrunFlags(command.Flags())
	command.RunE = func(_ *cobra.Command, args []string) error {
		if err := applyPetVariables(command.Flags()); err != nil {
			return err
		}
		if err := f.rendezvous(); err != nil {
			return err
		}
		if err := f.countDevices(); err != nil {
			return err
		}
		if err := f.program(args); err != nil {
			return err
		}
		f.Routing.Prefix = f.linePrefix()
		if err := f.keepRedirected(); err != nil {
			return failed(err)
		}
		f.Settings = map[string]string{
			framework.TorchRunID: f.runID, framework.TorchRole: f.role,
			framework.TorchPort: strconv.Itoa(f.storePort), framework.TorchLocalMacro: "${local_rank}",
		}
		return f.launch()
	}
	return command
}

func newTorchrunFlags(flags *pflag.FlagSet) *torchrunFlags {
	f := &torchrunFlags{jobFlags: jobFlags{Spec: job.NewSpec(job.Run)}, leastNodes: 1, mostNodes: 1, backend: "static"}
	f.Routing, f.HostPerAgent, f.PerNode, f.LastCall = &job.Routing{}, true, "1", defaultLastCall
	flags.SetInterspersed(false)
	flags.SortFlags = false

	flags.Var(&value{kind: "N|MIN:MAX", text: "1", parse: f.parseNodes}, "nnodes", "the number of nodes")
	flags.Var(&value{kind: "K|gpu|cpu|auto", text: "1", parse: f.parsePerNode}, "nproc-per-node", "ranks on each node")
	flags.Var(oneOf(&f.backend, "static", "c10d"), "rdzv-backend", "whether nodes are given their ranks, or get them by name")
	flags.StringVar(&f.endpoint, "rdzv-endpoint", "", "the `HOST[:PORT]` where the nodes meet")
	flags.StringVar(&f.runID, "rdzv-id", "none", "the `ID` that the nodes of one job share")
	flags.Var(&value{kind: "KEY=VALUE,...", parse: f.parseConf}, "rdzv-conf", "timeouts, and is_host")
	flags.BoolVar(&f.standalone, "standalone", false, "run on this node alone, on a free port")
	flags.Var(number(&f.nodeRank, 0, job.MaxNodes-1), "node-rank", "which node this is, if static")
	flags.StringVar(&f.masterAddr, "master-addr", "127.0.0.1", "the `HOST` of node 0, if static")
	flags.Var(number(&f.masterPort, 0, 65535), "master-port", "its port (default 29500; a free one on a single node)")
	flags.Var(number(&f.Gang().MaxRestarts, 0, 1<<30), "max-restarts", "new attempts after a failure")
	flags.Var(&value{kind: "D", parse: f.parseShutdownTimeout}, "shutdown-timeout", "time until SIGKILL, once the ranks are told to end")
	flags.StringVar(&f.role, "role", "default", "the ranks' ROLE_`NAME`")
	flags.BoolVarP(&f.module, "module", "m", false, "SCRIPT is a Python module")
	flags.BoolVar(&f.noPython, "no-python", false, "SCRIPT is a program of its own")
	flags.BoolVar(&f.runPath, "run-path", false, "SCRIPT is a Python file, whatever the two flags above say")
	flags.StringVar(&f.LogDir, "log-dir", "", "keep all output in `DIR`/JOB/attempt-N/rank-R.log")
	flags.VarP(streams(&f.Routing.Hidden), "redirects", "r", "only log stdout (1), stderr (2) or both (3); by local rank as in 0:1,1:3")
	flags.VarP(streams(&f.Routing.Labelled), "tee", "t", "log these streams, and show them with a label")
	flags.Var(&value{kind: "RANKS", parse: f.parseFilter}, "local-ranks-filter", "the local ranks whose output is shown")
	flags.StringVar(&f.prefixTemplate, "log-line-prefix-template", "", "the label of --tee: a `TEXT` with ${role_name}, ${local_rank}, ${rank} or ${hostname}")
	flags.Var(&value{kind: strings.Join(host.TorchBindings, "|"), parse: oneOf(&f.Bind, host.TorchBindings...).Set}, "numa-binding", "pin local rank i to CPUs near GPU i")

	hidden := func(name string, v *value) *pflag.Flag {
		flag := flags.VarPF(v, name, "", "")
		flag.Hidden = true
		return flag
	}
	// muster does not poll, does not start ranks from Python, learns a node's address from its connection, and has every
	// node wait for the job's verdict.
	for _, name := range []string{"monitor-interval", "start-method", "local-addr", "exit-barrier-timeout"} {
		hidden(name, &value{parse: func(string) error { return nil }})
	}
	hidden("signals-to-handle", &value{parse: checkSignals})
	hidden("event-log-handler", unsupported("muster logs no events", "null"))
	hidden("logs-specs", unsupported("muster loads no Python plug-ins", "default"))
	hidden("duplicate-stdout-filters", unsupported("filter the logs of --log-dir instead"))
	hidden("duplicate-stderr-filters", unsupported("filter the logs of --log-dir instead"))
	hidden("print-completion", unsupported("see muster completion"))
	hidden("virtual-local-rank", unsupported("every rank sees all the node's devices", "0")).NoOptDefVal = "1"

	var names []string
	flags.VisitAll(func(flag *pflag.Flag) { names = append(names, flag.Name) })
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(spellOut(name, names))
	})
	return f
}

// spellOut takes underscores for dashes and, as Python's argparse does, a prefix for the only name that has it.
func spellOut(name string, names []string) string {
	name = strings.ReplaceAll(name, "_", "-")
	if matches := slices.DeleteFunc(slices.Clone(names), func(n string) bool { return !strings.HasPrefix(n, name) }); len(matches) == 1 {
		return matches[0]
	}
	return name
}

// fallbacks are the variables that torchrun reads where neither a flag nor its PET_ variable is given.
var fallbacks = map[string]string{
	"shutdown-timeout":         "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
	"log-line-prefix-template": "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
}

// applyPetVariables gives the flags that are not on the command line the values of their variables.
func applyPetVariables(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		key := "PET_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if os.Getenv(key) == "" {
			key = fallbacks[flag.Name]
		}
		text := os.Getenv(key)
		if text == "" || flag.Changed || err != nil || slices.Contains([]string{"help", "logs-specs", "numa-binding", "print-completion"}, flag.Name) {
			return
		}
		if n, notNumber := strconv.Atoi(text); flag.Value.Type() == "bool" && notNumber == nil {
			text = strconv.FormatBool(n != 0)
		}
		if err = flag.Value.Set(text); err != nil {
			err = fmt.Errorf("%s=%s: %w", key, os.Getenv(key), err)
		}
	})
	return err
}

// unsupported refuses every value but those that ask for nothing.
func unsupported(why string, harmless ...string) *value {
	return &value{parse: func(text string) error {
		if text == "" || slices.Contains(harmless, text) {
			return nil
		}
		return errors.New("muster cannot honour this: " + why)
	}}
}

func checkSignals(list string) error {
	for name := range strings.SplitSeq(list, ",") {
		if !slices.Contains([]string{"SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"}, strings.TrimSpace(name)) {
			return fmt.Errorf("muster cannot honour this: it does not handle %s", name)
		}
	}
	return nil
}

func (f *torchrunFlags) parseShutdownTimeout(text string) error {
	err := duration(&f.Grace, 0).Set(text)
	f.FailGrace = f.Grace
	return err
}

func (f *torchrunFlags) parseFilter(list string) (err error) {
	if list != "" {
		f.Routing.Only, err = job.ParseRankSet(list)
	}
	return err
}

func streams(to *job.Streams) *value {
	return &value{kind: "STREAMS", parse: func(text string) error {
		if number((*int)(&to.All), 0, 3).Set(text) == nil {
			to.ByLocal = nil
			return nil
		}
		*to = job.Streams{ByLocal: map[int]job.Stream{}}
		for pair := range strings.SplitSeq(text, ",") {
			var local, stream int
			left, right, _ := strings.Cut(pair, ":")
			if number(&local, 0, job.MaxRanksPerNode).Set(left) != nil || number(&stream, 0, 3).Set(right) != nil {
				return errors.New("give 0, 1 (stdout), 2 (stderr) or 3 (both), or one of these for each local rank, as in 0:1,1:3")
			}
			to.ByLocal[local] = job.Stream(stream)
		}
		return nil
	}}
}

func (f *torchrunFlags) program(args []string) error {
	switch {
	case len(args) == 0 || args[0] == "":
		return errors.New("name a script to run")
	case f.runPath:
		f.module, f.noPython = false, false
	case f.module && f.noPython:
		return errors.New("--module and --no-python cannot be used together")
	}
	if f.module {
		args = append([]string{"-m"}, args...)
	} else if !f.noPython {
		script, err := pythonScript(args)
		if err != nil {
			return err
		}
		args = script.Args[1:]
	}
	if !f.noPython {
		args = append([]string{torchrunPython(), "-u"}, args...)
	}
	f.Gang().Command.Args = args
	if _, set := os.LookupEnv("OMP_NUM_THREADS"); !set && !f.oneRankPerNode() {
		f.Gang().Command.Env = []string{"OMP_NUM_THREADS=1"}
	}
	return nil
}

func torchrunPython() string { return cmp.Or(os.Getenv("PYTHON_EXEC"), python()) }

// linePrefix fills in the template as Python's string.Template does, which leaves unknown names as they are.
func (f *torchrunFlags) linePrefix() string {
	if f.prefixTemplate == "" {
		return ""
	}
	hostname, _ := os.Hostname()
	values := map[string]string{"$": "$", "role_name": f.role, "hostname": hostname, "rank": job.RankMark, "local_rank": job.LocalRankMark}
	return regexp.MustCompile(`\$(\$|\w+|\{\w+\})`).ReplaceAllStringFunc(f.prefixTemplate, func(name string) string {
		if text, known := values[strings.Trim(name[1:], "{}")]; known {
			return text
		}
		return name
	})
}

func (f *torchrunFlags) oneRankPerNode() bool {
	count, _ := launch.PerNode(f.PerNode, os.Environ()) // the launch reports any error
	return count == 1
}

// keepRedirected finds a place for the logs that the flags ask for, if they name none.
func (f *torchrunFlags) keepRedirected() (err error) {
	if f.LogDir != "" || !f.Routing.Hidden.Any() && !f.Routing.Labelled.Any() {
		return nil
	}
	if f.LogDir, err = os.MkdirTemp("", "torchelastic_"); err == nil {
		fmt.Fprintln(os.Stderr, "muster: the logs are in", f.LogDir)
	}
	return err
}
