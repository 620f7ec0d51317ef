package proc

import (
	"bufio"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
)

// lookPath returns the file that a command runs, searching the command's own PATH as a shell would.
func lookPath(c job.Command) (string, *job.Failed) {
	name := c.Args[0]
	if strings.Contains(name, "/") {
		return name, nil
	}
	search, set := environ.Lookup(c.Env, "PATH")
	if !set {
		search = "/usr/local/bin:/usr/bin:/bin"
	}
	unexecutable := ""
	for dir := range strings.SplitSeq(search, ":") {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(within(c.Dir, path)); err == nil && info.Mode().IsRegular() {
			if info.Mode()&0o111 != 0 {
				return path, nil
			}
			unexecutable = path
		}
	}
	if unexecutable != "" {
		return unexecutable, nil
	}
	if info, err := os.Stat(within(c.Dir, name)); err == nil && !info.IsDir() {
		return "", cannot(job.ExitNotFound, c, "not found on PATH; for the file in this folder, write ./"+name)
	}
	return "", cannot(job.ExitNotFound, c, "not found on PATH")
}

// preload reads what starting a command needs first: its folder, its program, and a script's interpreter.
func preload(c job.Command) {
	os.Stat(c.Dir)
	path, _ := lookPath(c)
	if interpreter, isScript := strings.CutPrefix(firstLine(within(c.Dir, path)), "#!"); isScript {
		path, _, _ = strings.Cut(strings.TrimSpace(interpreter), " ")
		firstLine(within(c.Dir, path))
	}
}

func within(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

func cannot(exitCode int, c job.Command, why string) *job.Failed {
	return new(job.Fail(exitCode, fmt.Sprintf("cannot run %q: %s", c.Args[0], why)))
}

// explain says why exec failed, which its error number alone often does not.
func explain(c job.Command, path string, err error) *job.Failed {
	if _, dirErr := os.Stat(c.Dir); c.Dir != "" && dirErr != nil {
		return cannot(job.ExitInternal, c, "its working folder: "+dirErr.Error())
	}
	path = within(c.Dir, path)
	info, statErr := os.Stat(path)
	switch {
	case errors.Is(statErr, os.ErrNotExist), errors.Is(statErr, syscall.ENOTDIR):
		return cannot(job.ExitNotFound, c, "no such file")
	case statErr == nil && info.IsDir():
		return cannot(job.ExitNotExecutable, c, "it is a folder")
	case statErr == nil && info.Mode()&0o111 == 0:
		return cannot(job.ExitNotExecutable, c, fmt.Sprintf("it is not executable (mode %s)", info.Mode()))
	case errors.Is(err, syscall.EAGAIN), errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.EMFILE):
		return cannot(job.ExitInternal, c, err.Error()+"; check the limits on processes and memory")
	case !errors.Is(err, syscall.ENOEXEC) && !errors.Is(err, syscall.ENOENT):
		return cannot(job.ExitNotExecutable, c, err.Error())
	}
	if binary, elfErr := elf.Open(path); elfErr == nil {
		defer binary.Close()
		native := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]
		if binary.Machine != native {
			return cannot(job.ExitNotExecutable, c, fmt.Sprintf("it is built for %s, and this machine is %s", cpuName(binary.Machine), cpuName(native)))
		}
		if errors.Is(err, syscall.ENOENT) {
			return cannot(job.ExitNotExecutable, c, "its dynamic loader is missing: it is built for another system")
		}
		return cannot(job.ExitNotExecutable, c, err.Error())
	}
	if interpreter, isScript := strings.CutPrefix(firstLine(path), "#!"); isScript {
		return cannot(job.ExitNotExecutable, c, fmt.Sprintf("its interpreter %q cannot be run", interpreter))
	}
	return cannot(job.ExitNotExecutable, c, "it is neither a program nor a script that begins with #!")
}

func cpuName(m elf.Machine) string { return strings.ToLower(strings.TrimPrefix(m.String(), "EM_")) }

func firstLine(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() { // opening a FIFO would block
		return ""
	}
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	line, _ := bufio.NewReaderSize(f, 256).ReadSlice('\n')
	return strings.TrimSuffix(string(line), "\n")
}

// Interpreted returns the arguments of the binary that a command comes down to: its own, or those of the interpreter
// that its #! line names, directly or through env. It is nil if that is no binary either. No loop may call it.
func Interpreted(c job.Command) []string {
	start := func(c job.Command) string {
		path, _ := lookPath(c)
		if filepath.Base(filepath.Dir(path)) == "shims" { // of pyenv or its like, which only exec the binary of that name
			return elf.ELFMAG
		}
		return firstLine(within(c.Dir, path))
	}
	if line, isScript := strings.CutPrefix(start(c), "#!"); isScript {
		words := strings.Fields(line)
		if len(words) > 1 && filepath.Base(words[0]) == "env" {
			words = slices.DeleteFunc(words[1:], func(word string) bool { return word == "-S" })
		}
		script, _ := lookPath(c)
		c.Args = slices.Concat(words, []string{script}, c.Args[1:])
	}
	if !strings.HasPrefix(start(c), elf.ELFMAG) {
		return nil
	}
	return c.Args
}
