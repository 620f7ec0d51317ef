package rendezvous

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/engine"
)

// A shared file system sends no events, so it is polled: eagerly at first, and gently by a launch that drags on.
const (
	firstPause = 2 * time.Millisecond
	lastPause  = 500 * time.Millisecond
)

// folder meets through the state folder, which the hosts must share. It carries only addresses.
type folder struct {
	dir, launch string
	secret      []byte
	otherwise   string // what to set if the folder is not shared
	posted      string

	// Without a shared folder, agents that have the user's secret still find a leader at one of these.
	host  string
	ports []int
}

// likelyPorts follow from the launch's name. There are several, since one may be taken.
func likelyPorts(launch string, in job.PortRange) (ports []int) {
	if in == (job.PortRange{}) {
		// Below the ports that Linux hands out by itself, and those of torch and Kubernetes.
		in = job.PortRange{First: 18000, Last: 26999}
	}
	count := in.Last - in.First + 1
	start := int(crc32.ChecksumIEEE([]byte(launch)) % uint32(count))
	for i := range min(4, count) {
		ports = append(ports, in.First+(start+i)%count)
	}
	return ports
}

func openFolder(p engine.Placement, secret []byte, ports job.PortRange) (*folder, error) {
	f := &folder{launch: p.Job, secret: secret, otherwise: "give --leader HOST:PORT"}
	switch {
	case p.FirstHost != "" && secret != nil:
		f.host, f.ports = p.FirstHost, likelyPorts(p.Job, ports)
	case p.FirstHost != "":
		f.otherwise = "set MUSTER_SECRET; under pyxis, srun --container-mount-home will do"
	case secret == nil:
		f.otherwise += " and set MUSTER_SECRET"
	}
	var err error
	if f.dir, err = state.Dir(); err != nil && f.host == "" {
		return nil, f.unusable(err)
	}
	if secret == nil && p.FirstHost != "" && host.InsideEnroot(f.dir) { // waiting would only hold the machines
		return nil, f.unusable(fmt.Errorf("%s is inside this machine's container", f.dir))
	}
	if secret == nil {
		key, err := state.Key()
		if err != nil {
			return nil, f.unusable(err)
		}
		// With a secret for each launch, a stale address that another job of the user's has taken leads nowhere.
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(p.Job))
		f.secret = hex.AppendEncode(nil, mac.Sum(nil))
	}
	return f, nil
}

func (f *folder) unusable(err error) error {
	return fmt.Errorf("the agents cannot meet in the state folder (%w): set MUSTER_DIR to a folder that the machines share, or %s",
		err, f.otherwise)
}

func (f *folder) announce(_ context.Context, addrs []string) (Contact, error) {
	var err error
	if f.posted, err = state.PostLeader(f.launch, addrs); err != nil && f.host == "" {
		return Contact{}, f.unusable(err)
	}
	return Contact{addrs, f.secret}, nil
}

func (f *folder) find(ctx context.Context) (Contact, error) {
	for pause := firstPause; ; pause = min(pause+pause/4, lastPause) {
		addrs := state.FindLeader(f.launch)
		if len(addrs) == 0 {
			addrs = f.guess()
		}
		if len(addrs) > 0 {
			return Contact{addrs, f.secret}, nil
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return Contact{}, fmt.Errorf("waiting for %v: %w", f, context.Cause(ctx))
		}
	}
}

// guess begins with another port each time, as the leader of another launch may answer at the first.
func (f *folder) guess() (addrs []string) {
	for _, port := range f.ports {
		addrs = append(addrs, net.JoinHostPort(f.host, strconv.Itoa(port)))
	}
	if len(f.ports) > 0 {
		f.ports = slices.Concat(f.ports[1:], f.ports[:1])
	}
	return addrs
}

func (f *folder) String() string {
	if f.host != "" {
		return "the leader on " + f.host + " (if task 0 runs elsewhere and the state folder is not shared, give --leader HOST:PORT)"
	}
	return fmt.Sprintf("the leader of %s to leave its address in %s (if the machines do not share that folder, "+
		"set MUSTER_DIR to one that they do, or %s)", f.launch, f.dir, f.otherwise)
}
