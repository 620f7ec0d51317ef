package main

import (
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/job"
)

// msrunFlags are those of MindSpore's launcher.
type msrunFlags struct {
	workers, localWorkers, nodeRank int
	masterAddr                      string
	masterPort, timeout             int
	logDir, tail, rankTable         string
	bindCore, bindNUMA              bool
}

func msrunCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "msrun [flags] SCRIPT [ARGS]",
		Short:   "Run a MindSpore script with msrun's flags",
		Example: "  muster msrun --worker_num=8 --local_worker_num=8 --join=True train.py",
	}
	m := &msrunFlags{}
	flags := command.Flags()
	flags.SetInterspersed(false)
	flags.SortFlags = false
	counted := func(to *int, name string, preset, least, most int, usage string) {
		v := number(to, least, most)
		*to, v.text = preset, strconv.Itoa(preset)
		flags.Var(v, name, usage)
	}
	counted(&m.workers, "worker_num", 8, 1, job.MaxRanks, "workers in the whole job")
	counted(&m.localWorkers, "local_worker_num", 8, 1, job.MaxRanksPerNode, "workers on each machine")
	counted(&m.nodeRank, "node_rank", -1, -1, job.MaxNodes-1, "which machine this is; -1 numbers them as they come")
	flags.StringVar(&m.masterAddr, "master_addr", "127.0.0.1", "the address of node 0")
	counted(&m.masterPort, "master_port", 8118, 1, 65535, "where the nodes meet; the scheduler gets a free port")
	counted(&m.timeout, "cluster_time_out", 600, math.MinInt32, math.MaxInt32, "seconds for the cluster to form; negative for no limit")
	flags.StringVar(&m.logDir, "log_dir", "", "keep all output in `DIR`/JOB/attempt-0")
	flags.StringVar(&m.tail, "tail_worker_log", "-1", "the `RANKS` whose output is shown; -1 for all")
	flags.Var(pythonBool(new(bool)), "join", "has no effect: muster always waits for the job")
	flags.Var(pythonBool(&m.bindCore), "bind_core", "pin each worker to its share of the cores")
	flags.Var(pythonBool(&m.bindNUMA), "bind_numa", "pin each worker to a NUMA node")
	flags.StringVar(&m.rankTable, "rank_table_file", "", "passed on as RANK_TABLE_FILE")
	for _, flag := range []struct{ name, preset, why string }{
		{"sim_level", "-1", "a dry run forms no cluster: use MindSpore's own msrun"},
		{"sim_rank_id", "-1", "a dry run forms no cluster: use MindSpore's own msrun"},
		{"worker_log_name", "", "muster names a worker's log rank-R.log"},
	} {
		flags.Var(&value{parse: func(text string) error {
			if text != flag.preset {
				return errors.New(flag.why)
			}
			return nil
		}}, flag.name, "")
		flags.MarkHidden(flag.name)
	}
	command.RunE = func(_ *cobra.Command, args []string) error {
		f, err := m.translate(args)
		if err != nil {
			return err
		}
		return f.launch()
	}
	return command
}

// pythonBool is a flag that needs a value, as in `--join True`.
func pythonBool(to *bool) *value {
	return &value{kind: "True|False", parse: func(text string) error {
		*to = strings.EqualFold(text, "true")
		if !*to && !strings.EqualFold(text, "false") {
			return errors.New("give True or False")
		}
		return nil
	}}
}

func (m *msrunFlags) translate(args []string) (f *jobFlags, err error) {
	if os.Getenv("MS_SIMULATION_LEVEL") != "" {
		return nil, errors.New("MS_SIMULATION_LEVEL is set, and a dry run forms no cluster: use MindSpore's own msrun")
	}
	f = &jobFlags{Spec: job.NewSpec(job.Run)}
	f.Frameworks, f.LogDir = []string{framework.MindSpore}, m.logDir
	if err := m.place(f); err != nil {
		return nil, err
	}
	if m.tail != "-1" {
		if err := f.parseShow(m.tail); err != nil {
			return nil, fmt.Errorf("--tail_worker_log: %w", err)
		}
		shown := f.Show[""]
		if len(f.Show) > 1 || shown == nil {
			return nil, errors.New("--tail_worker_log: give ranks such as 0,2")
		}
		if last := shown[len(shown)-1]; last >= m.workers {
			return nil, fmt.Errorf("--tail_worker_log %d: the last worker is %d", last, m.workers-1)
		}
	}
	if m.bindCore {
		f.Bind = "cores"
	} else if m.bindNUMA {
		f.Bind = "numa"
	}
	f.StartTimeout = time.Duration(m.timeout) * time.Second
	if m.timeout <= 0 {
		f.StartTimeout = math.MaxInt32 * time.Second
	}

	if f.Gang().Command, err = program(args); err != nil {
		return nil, err
	}
	f.Gang().Command.Env = []string{"MS_TOPO_TIMEOUT=" + strconv.Itoa(m.timeout)}
	if m.rankTable != "" {
		f.Gang().Command.Env = append(f.Gang().Command.Env, "RANK_TABLE_FILE="+m.rankTable)
	}
	return f, nil
}

// place says how many nodes there are, and which this is.
func (m *msrunFlags) place(f *jobFlags) error {
	if m.workers%m.localWorkers != 0 {
		return fmt.Errorf("--worker_num %d is no multiple of --local_worker_num %d", m.workers, m.localWorkers)
	}
	f.Gang().Ranks, f.Nodes, f.NodeRank = m.workers, m.workers/m.localWorkers, m.nodeRank
	if f.Nodes == 1 {
		f.NodeRank = 0
		return nil
	}
	if m.nodeRank >= f.Nodes {
		return fmt.Errorf("--node_rank %d: with %d machines, the last is %d", m.nodeRank, f.Nodes, f.Nodes-1)
	}
	if m.nodeRank < 0 {
		f.NodeRank = job.AnyNode
	}
	return f.parseLeader(net.JoinHostPort(m.masterAddr, strconv.Itoa(m.masterPort)))
}
