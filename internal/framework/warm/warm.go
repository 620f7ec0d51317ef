// Package warm describes the parent from which Python ranks are forked, once it has done their imports.
//
// The parent is the ranks' own command, with the folder python/ first on its path. Python runs that folder's
// sitecustomize before the program, and only the forked ranks return from it. Package proc starts the parent and
// speaks to it.
package warm

import (
	"crypto/sha256"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/lazy"
)

//go:embed python/entry.py python/muster_warm/*.py
var sources embed.FS

// envSettings names the parent's file of settings.
const envSettings = "MUSTER_WARM_PARENT"

// settings is what the parent is told.
type settings struct {
	Kind, Program string // -c and the code, -m and the module, or "" and the script
	Arguments     int    // how many the program has, at the end of the command line
	RankVariables []string
	Hook          string   // the folder of muster's other sitecustomize
	Path, Modules []string // of a pool's driver
}

// Ranks describes those that a parent is to serve.
type Ranks struct {
	// One and Other are the commands of two ranks that have as little in common as any two can.
	One, Other job.Command
	Bound      bool   // to CPUs
	Hook       string // the folder on their path that holds muster's hook
	Imports    string // what a pool's driver has imported, as JSON
}

// Parent is how the ranks' parent differs from them.
type Parent struct {
	sharedArgs       int // the others depend on the rank
	rankVariables    []string
	folder, settings string
}

// Prepare writes the parent's files into a folder, or says why the ranks must start cold.
func Prepare(folder string, ranks Ranks) (*Parent, error) {
	s, err := parse(ranks.One)
	if err != nil {
		return nil, err
	}
	if other, _ := parse(ranks.Other); other.Program != s.Program {
		return nil, errors.New("the ranks run different programs")
	}
	for _, name := range []string{"OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"} {
		if ranks.Bound && environ.Get(ranks.One.Env, name) != "" {
			return nil, fmt.Errorf("with %s, OpenMP would keep every rank on the parent's CPUs", name)
		}
	}
	for _, variable := range ranks.One.Env {
		if !slices.Contains(ranks.Other.Env, variable) {
			s.RankVariables = append(s.RankVariables, environ.Key(variable))
		}
	}
	s.Hook = ranks.Hook
	if ranks.Imports != "" {
		if err := json.Unmarshal([]byte(ranks.Imports), &s); err != nil {
			return nil, fmt.Errorf("the driver's list of imports: %w", err)
		}
	}
	text, _ := json.Marshal(s)
	shared := 0
	for shared < len(ranks.One.Args) && ranks.One.Args[shared] == ranks.Other.Args[shared] {
		shared++
	}
	p := &Parent{shared, s.RankVariables, folder, filepath.Join(folder, fmt.Sprintf("%x.json", sha256.Sum256(text)))}
	if strings.Contains(folder, ":") {
		return nil, fmt.Errorf("PYTHONPATH cannot hold %s", folder)
	}
	return p, errors.Join(install(folder), writeOnce(p.settings, text))
}

// Command turns a rank's command into the parent's.
func (p *Parent) Command(rank job.Command) job.Command {
	path := p.folder
	if rest := environ.Get(rank.Env, "PYTHONPATH"); rest != "" {
		path += ":" + rest
	}
	rank.Args = rank.Args[:p.sharedArgs]
	rank.Env = environ.With(environ.Without(rank.Env, p.rankVariables...), "PYTHONPATH="+path, envSettings+"="+p.settings)
	return rank
}

func install(folder string) error {
	return fs.WalkDir(sources, "python", func(name string, entry fs.DirEntry, _ error) error {
		path := filepath.Join(folder, strings.Replace(strings.TrimPrefix(name, "python"), "entry.py", "sitecustomize.py", 1))
		if entry.IsDir() {
			return os.MkdirAll(path, 0o700)
		}
		text, _ := sources.ReadFile(name)
		return writeOnce(path, text)
	})
}

// writeOnce makes a file appear whole, since a parent may be reading the folder.
func writeOnce(path string, text []byte) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "draft")
	if err != nil {
		return err
	}
	_, err = draft.Write(text)
	if err = errors.Join(err, draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

var pythonName = lazy.Regexp(`^python(3[.0-9]*t?)?$`)

// parse finds the program in a Python command line. It must refuse whatever would not run sitecustomize, since the
// parent would then run the program.
func parse(c job.Command) (s settings, _ error) {
	args := proc.Interpreted(c)
	if args == nil || !pythonName().MatchString(filepath.Base(args[0])) {
		return s, fmt.Errorf("%s is not Python itself, nor a script whose first line names Python", c.Args[0])
	}
	for i := 1; i < len(args); i++ {
		options, isOption := strings.CutPrefix(args[i], "-")
		if options == "-" && i+1 < len(args) {
			i, isOption = i+1, false
		}
		if !isOption {
			return settings{Program: args[i], Arguments: len(args) - i - 1}, nil
		}
		options = strings.TrimLeft(options, "bBOPqRsu")
		if options == "" && args[i] != "-" {
			continue
		}
		if options == "" || !strings.Contains("cmWX", options[:1]) {
			return s, fmt.Errorf("Python has the option %s", args[i]) //nolint:staticcheck // a name
		}
		value := options[1:]
		if value == "" && i+1 < len(args) {
			i++
			value = args[i]
		}
		if options[0] == 'c' || options[0] == 'm' {
			return settings{Kind: "-" + options[:1], Program: value, Arguments: len(args) - i - 1}, nil
		}
	}
	return s, errors.New("Python is given no program") //nolint:staticcheck // a name
}
