package framework

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/store/httpkv"
)

const (
	paddlePort = "paddle" // rank 0 hosts Paddle's own store there
	kvPort     = "kv"

	// firstTrainerPort is Paddle's default for a machine's first rank. In dynamic mode an endpoint is only a name,
	// and nothing listens on it.
	firstTrainerPort = 6170
)

var paddle = framework{
	name: "paddle", optional: true,
	serve: (*Services).servePaddle, command: withEnv(Rank.paddleEnv), rootPort: always(paddlePort),
}

func (s *Services) servePaddle() error {
	for i, addr := range s.site.Addrs {
		if strings.Contains(addr, ":") {
			return fmt.Errorf("--framework paddle: the machines reach each other by IPv6 (%s), which Paddle cannot use", addr)
		}
		s.Addrs = append(s.Addrs, slices.Repeat([]string{addr}, s.site.Plan.Shares[i].Count)...)
	}
	if err := s.hold(paddlePort, 0); err != nil {
		return err
	}
	l, err := s.listen(kvPort, 0)
	if err != nil {
		return err
	}
	server := httpkv.Serve(l, func(err error) { s.site.Notice("MUSTER_KV_ENDPOINT: " + err.Error()) })
	s.closers = append(s.closers, server.Close)
	return nil
}

func (r Rank) paddleEnv(env []string) []string {
	// fleet.init counts the endpoints, and without them runs alone.
	endpoints, seen := make([]string, len(r.Addrs)), map[string]int{}
	for rank, addr := range r.Addrs {
		endpoints[rank] = addr + ":" + strconv.Itoa(firstTrainerPort+seen[addr])
		seen[addr]++
	}
	env = environ.With(env,
		"PADDLE_MASTER="+r.rootEndpoint(paddlePort), "MUSTER_KV_ENDPOINT="+r.endpoint(kvPort),
		number("PADDLE_TRAINER_ID", r.Rank), number("PADDLE_TRAINERS_NUM", r.Size),
		number("PADDLE_GLOBAL_RANK", r.Rank), number("PADDLE_GLOBAL_SIZE", r.Size),
		number("PADDLE_LOCAL_RANK", r.Local()), number("PADDLE_LOCAL_SIZE", r.LocalSize),
		number("PADDLE_RANK_IN_NODE", r.Local()), number("PADDLE_NNODES", r.Hosts),
		"PADDLE_CURRENT_ENDPOINT="+endpoints[r.Rank], "PADDLE_TRAINER_ENDPOINTS="+strings.Join(endpoints, ","),
	)
	gpus, err := host.GPUs(env)
	if err != nil {
		env = environ.WithDefaults(env, "PADDLE_DISTRI_BACKEND=gloo")
	}
	if environ.Get(env, "PADDLE_DISTRI_BACKEND") == "gloo" {
		return env
	}
	device := r.Local()
	if gpus == 1 { // as where the engine gives each task its own
		device = 0
	}
	return environ.WithDefaults(env,
		number("FLAGS_selected_gpus", device), number("FLAGS_selected_xpus", device), number("FLAGS_selected_npus", device))
}
