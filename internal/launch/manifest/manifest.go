// Package manifest prints the Kubernetes objects that run one muster command on several Pods.
package manifest

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/launch/engine"
)

const (
	// graceMargin is the time that muster has, after its own grace, to kill the ranks and print the verdict.
	graceMargin = 5 * time.Second
	// Kubernetes' limits on an Indexed Job and on a DNS label.
	maxNodes = 100_000
	maxLabel = 63
)

// Options describe a job.
type Options struct {
	Name  string // of all three objects; "muster" if empty
	Image string // with muster on its PATH
	GPUs  int    // NVIDIA GPUs for each Pod
	Nodes int    // Pods
	// Args is a muster command such as "run -n 8 train.py". Write adds --nodes, --node-rank and --leader.
	Args  []string
	Grace time.Duration // the command's --grace
	// HTTPPort, if not 0, is the port of the command's --http, which the Pods' probes then ask.
	HTTPPort int
	// Replacements is how many Pods may fail and be made again, for a command whose job takes late agents.
	Replacements int
}

// Write prints a Secret with a fresh MUSTER_SECRET, a headless Service and an Indexed Job, as YAML.
func Write(w io.Writer, o Options) error {
	o.Name = cmp.Or(o.Name, "muster")
	if err := o.check(); err != nil {
		return err
	}
	grace := int64(math.Ceil(o.Grace.Seconds() + graceMargin.Seconds()))
	text := fmt.Sprintf(objects, quote(o.Name), quote(string(state.NewSecret())), o.Nodes, grace, quote(o.Image), o.arguments(), o.failurePolicy())
	if o.GPUs > 0 {
		text += fmt.Sprintf(gpus, o.GPUs)
	}
	if o.HTTPPort != 0 {
		text += fmt.Sprintf(probes, o.HTTPPort)
	}
	_, err := io.WriteString(w, text)
	return err
}

const objects = `apiVersion: v1
kind: Secret
metadata:
  name: %[1]s
stringData:
  MUSTER_SECRET: %[2]s
---
apiVersion: v1
kind: Service
metadata:
  name: %[1]s
spec:
  clusterIP: None
  # The Pods need the leader's name in order to become ready.
  publishNotReadyAddresses: true
  selector:
    job-name: %[1]s
---
apiVersion: batch/v1
kind: Job
metadata:
  name: %[1]s
spec:
  completionMode: Indexed
  completions: %[3]d
  parallelism: %[3]d
%[7]s
  template:
    spec:
      subdomain: %[1]s
      restartPolicy: Never
      terminationGracePeriodSeconds: %[4]d
      # Else a Service named muster-something would set MUSTER_ variables.
      enableServiceLinks: false
      volumes:
        # A container's own /dev/shm holds 64 MB, too little for NCCL and for PyTorch's data loaders.
        - name: shm
          emptyDir: {medium: Memory}
      containers:
        - name: muster
          image: %[5]s
          command: [muster]
          args:
%[6]s
          env:
            - name: MUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: %[1]s, key: MUSTER_SECRET}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          terminationMessagePolicy: FallbackToLogsOnError
`

const gpus = `          resources:
            limits:
              nvidia.com/gpu: %d
`

// A job that restarts, or a pool that is broken, is unhealthy for as long as that takes, and must not be ended for it.
const probes = `          livenessProbe:
            httpGet: {path: /livez, port: %[1]d}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: %[1]d}
            timeoutSeconds: 5
`

// failurePolicy returns the lines that say which Pods are made again.
func (o Options) failurePolicy() string {
	if o.Replacements == 0 {
		return `  # A gang ends as a whole, so a single new Pod would have nobody to join. See muster's --max-restarts.
  # With backoffLimit, the first failed Pod would have the others deleted, and their logs with them.
  backoffLimitPerIndex: 0`
	}
	return fmt.Sprintf(`  # A Pod that is lost is made again, and joins the job. Any other status but 0 is the job's own verdict.
  backoffLimit: %d
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Count
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob
        onExitCodes: {containerName: muster, operator: NotIn, values: [125, 137]}`, o.Replacements)
}

// arguments returns the lines of the container's args.
func (o Options) arguments() string {
	args := []string{
		o.Args[0],
		"--nodes=" + strconv.Itoa(o.Nodes),
		"--node-rank=$(JOB_COMPLETION_INDEX)",
		fmt.Sprintf("--leader=%s-0.%[1]s:%d", o.Name, engine.DefaultPort),
	}
	for _, arg := range o.Args[1:] {
		// The kubelet expands $(NAME), and turns every $$ into $.
		args = append(args, strings.ReplaceAll(arg, "$", "$$"))
	}
	for i, arg := range args {
		args[i] = "            - " + quote(arg)
	}
	return strings.Join(args, "\n")
}

// quote returns valid UTF-8 as a YAML string. Go's escapes are a subset of YAML's, with the same meaning.
func quote(text string) string { return strconv.Quote(text) }

// check applies what Kubernetes asks beyond the command line's own rules.
func (o Options) check() error {
	switch {
	case o.Nodes < 1 || o.Nodes > maxNodes:
		return fmt.Errorf("an Indexed Job has 1 to %d nodes, not %d", maxNodes, o.Nodes)
	case strings.ContainsFunc(o.Image, func(c rune) bool { return c <= ' ' || c >= unicode.MaxASCII }):
		return fmt.Errorf("%q is not the name of an image", o.Image)
	case o.HTTPPort == engine.DefaultPort:
		return fmt.Errorf("port %d is the leader's: give --http another", o.HTTPPort)
	}
	for _, arg := range o.Args {
		if !utf8.ValidString(arg) || strings.ContainsRune(arg, 0) {
			return fmt.Errorf("the argument %q is not text, which is all that Kubernetes can carry", arg)
		}
	}
	return checkName(o.Name, o.Nodes)
}

// checkName applies the strictest rules of the three objects: a Service's letters, and the length of the last
// Pod's host name.
func checkName(name string, nodes int) error {
	const letters = "abcdefghijklmnopqrstuvwxyz"
	if strings.Trim(name, letters+"0123456789-") != "" || !strings.Contains(letters, name[:1]) || strings.HasSuffix(name, "-") {
		return fmt.Errorf("the name %q does not suit Kubernetes: use a-z, 0-9 and '-', start with a letter and do not end in '-'", name)
	}
	if room := maxLabel - len("-"+strconv.Itoa(nodes-1)); len(name) > room {
		return fmt.Errorf("the name %q is too long for the Pods' host names: %d characters fit", name, room)
	}
	return nil
}
