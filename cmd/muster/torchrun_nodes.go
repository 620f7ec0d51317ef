package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster/internal/job"
)

// torchrun's own defaults.
const (
	staticPort      = 29500
	c10dPort        = 29400
	defaultLastCall = 30 * time.Second
	keepAliveEvery  = 5 * time.Second
	keepAliveTries  = 3
)

func (f *torchrunFlags) parseNodes(text string) error {
	least, most, isRange := strings.Cut(text, ":")
	if !isRange {
		most = least
	}
	if number(&f.leastNodes, 1, job.MaxNodes).Set(least) != nil || number(&f.mostNodes, f.leastNodes, job.MaxNodes).Set(most) != nil {
		return fmt.Errorf("give a number from 1 to %d, or a rising pair such as 2:4", job.MaxNodes)
	}
	return nil
}

func (f *torchrunFlags) parseConf(list string) error {
	var every time.Duration
	var tries int
	keys := map[string]*value{
		"timeout":                duration(&f.StartTimeout, time.Millisecond),
		"join_timeout":           duration(&f.StartTimeout, time.Millisecond),
		"last_call_timeout":      duration(&f.LastCall, 0),
		"keep_alive_interval":    duration(&every, 100*time.Millisecond),
		"keep_alive_max_attempt": number(&tries, 1, 1<<20),
		"is_host":                {parse: f.parseIsHost},
		"store_type":             oneOf(new(string), "tcp"),
		// These bound steps of torchrun's own protocol.
		"read_timeout":      duration(new(time.Duration), 0),
		"close_timeout":     duration(new(time.Duration), 0),
		"heartbeat_timeout": duration(new(time.Duration), 0),
	}
	for _, pair := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' }) {
		key, text, _ := strings.Cut(pair, "=")
		v, known := keys[strings.TrimSpace(key)]
		if !known {
			return fmt.Errorf("muster cannot honour %s", key)
		}
		if err := v.Set(strings.TrimSpace(text)); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	if every != 0 || tries != 0 {
		beats := time.Duration(cmp.Or(tries, keepAliveTries))
		f.NodeTimeout = min(cmp.Or(every, keepAliveEvery), math.MaxInt64/beats) * beats
	}
	return nil
}

func (f *torchrunFlags) parseIsHost(text string) error {
	spellings := []string{"0", "1", "false", "true", "f", "t", "no", "yes", "n", "y"}
	i := slices.Index(spellings, strings.ToLower(text))
	f.isHost = new(i%2 == 1)
	if i < 0 {
		return errors.New("give true or false")
	}
	return nil
}

// rendezvous says which node this is, of how many, and where they meet.
func (f *torchrunFlags) rendezvous() (err error) {
	static := f.backend == "static" && !f.standalone
	f.Nodes, f.NodeRank = f.mostNodes, 0
	switch {
	case f.standalone && f.leastNodes > 1:
		return fmt.Errorf("--standalone is for one node, but --nnodes asks for %d", f.leastNodes)
	case static && f.nodeRank >= f.Nodes:
		return fmt.Errorf("--node-rank %d: with --nnodes %d, the last is %d", f.nodeRank, f.Nodes, f.Nodes-1)
	case f.standalone || static && f.Nodes == 1 && f.endpoint == "" && f.masterPort == 0:
		f.Nodes, f.runID = 1, ""
	case static:
		f.NodeRank, f.Leader = f.nodeRank, withPort(f.masterAddr, cmp.Or(f.masterPort, staticPort))
		if f.endpoint != "" {
			f.Leader = withPort(f.endpoint, staticPort)
		}
		if f.Nodes == 1 { // no leader needs the port, so torch's store gets it
			f.storePort, err = portOf(f.Leader)
		}
	case f.Nodes > 1:
		f.Leader, f.ByName, f.Launch = withPort(cmp.Or(f.endpoint, "localhost"), c10dPort), true, f.runID
		if f.leastNodes < f.mostNodes {
			f.MinNodes = f.leastNodes
		}
		if f.isHost == nil {
			f.NodeRank = job.AnyNode
		} else if !*f.isHost {
			f.NodeRank = job.AnyFollower
		}
	}
	return err
}

// withPort adds a port to an address that has none.
func withPort(address string, port int) string {
	address = strings.TrimSpace(address)
	if _, err := netip.ParseAddr(strings.Trim(address, "[]")); err != nil && strings.Contains(address, ":") {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), strconv.Itoa(port))
}

func portOf(address string) (port int, _ error) {
	if _, text, _ := net.SplitHostPort(address); number(&port, 0, 65535).Set(text) != nil {
		return 0, fmt.Errorf("address %q is not HOST:PORT", address)
	}
	return port, nil
}
