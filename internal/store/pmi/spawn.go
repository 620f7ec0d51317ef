package pmi

import (
	"bufio"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/lazy"
)

// spawnMax bounds a spawn request, with all its programs.
const spawnMax = 256 << 10

// A spawnRequest comes as a block for each program, and is answered after the last.
type spawnRequest struct {
	blocks []spawnBlock
	bytes  int
}

// A spawnBlock has a field on each line.
type spawnBlock map[string]string

var spawnField = lazy.Regexp(`^(nprocs|execname|totspawns|spawnssofar|argcnt|arg\d+|(?:preput|info)_(?:num|key_\d+|val_\d+))=`)

func (s *server) spawn() (reply string, _ error) {
	block, err := s.readBlock()
	if err != nil {
		return "", err
	}
	s.spawning.blocks = append(s.spawning.blocks, block)
	if block["spawnssofar"] != block["totspawns"] {
		return "", nil
	}
	apps, keys, err := s.spawning.parse()
	s.spawning = spawnRequest{}
	if err != nil {
		s.backend.Notice(fmt.Errorf("MPI_Comm_spawn: %w", err))
	} else {
		err = s.backend.Spawn(apps, keys)
	}
	return "spawn_result " + outcome(err), nil
}

// readBlock takes a line that is no field for more of the one before, since MPICH sends an argument's line feeds as they are.
func (s *server) readBlock() (spawnBlock, error) {
	lines, last := map[string][]string{}, ""
	for {
		line, err := s.readSpawnLine()
		if err != nil {
			return nil, err
		}
		if line == "endcmd" {
			break
		}
		if field := spawnField().FindStringSubmatch(line); field != nil && lines[field[1]] == nil {
			last, line = field[1], line[len(field[0]):]
		}
		lines[last] = append(lines[last], line)
	}
	block := spawnBlock{}
	for field, parts := range lines {
		block[field] = strings.Join(parts, "\n")
	}
	return block, nil
}

func (s *server) readSpawnLine() (string, error) {
	var line []byte
	for {
		more, err := s.in.ReadSlice('\n')
		line = append(line, more...)
		if s.spawning.bytes += len(more); s.spawning.bytes > spawnMax {
			return "", fmt.Errorf("a request to spawn is over the limit of %d bytes", spawnMax)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return strings.TrimSuffix(string(line), "\n"), err
		}
	}
}

func (r spawnRequest) parse() (apps []job.App, keys map[string]string, _ error) {
	for _, block := range r.blocks {
		app, err := block.app()
		if err != nil {
			return nil, nil, err
		}
		apps = append(apps, app)
	}
	return apps, r.blocks[0].pairs("preput"), nil
}

func (b spawnBlock) app() (app job.App, _ error) {
	info, program := b.pairs("info"), b["execname"]
	if info["hostfile"] != "" {
		return app, errors.New(`the info key "hostfile" is not supported`)
	}
	if folder := info["path"]; folder != "" && !strings.Contains(program, "/") {
		program = filepath.Clean(folder) + "/" + program
	}
	app.Ranks, _ = strconv.Atoi(b["nprocs"])
	app.Command = job.Command{Args: append([]string{program}, b.numbered("arg", 1)...), Dir: info["wdir"]}
	app.Hosts = strings.FieldsFunc(info["host"]+","+info["hosts"], func(r rune) bool { return r == ',' })
	return app, nil
}

// numbered returns the fields whose names count up from first.
func (b spawnBlock) numbered(prefix string, first int) (values []string) {
	for {
		value, present := b[prefix+strconv.Itoa(first+len(values))]
		if !present {
			return values
		}
		values = append(values, value)
	}
}

func (b spawnBlock) pairs(kind string) map[string]string {
	pairs := map[string]string{}
	for i, key := range b.numbered(kind+"_key_", 0) {
		pairs[key] = b[kind+"_val_"+strconv.Itoa(i)]
	}
	return pairs
}
