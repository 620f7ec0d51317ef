package pmi

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/job"
)

// The sizes that we advertise, each counting C's terminating NUL. MPICH 4.0 builds a whole request in 1024 bytes,
// and splits longer values over several keys by itself.
const (
	nameMax  = 128
	keyMax   = 64
	valueMax = 768
	lineMax  = 2048 // of a request; the rest of a longer one is ignored
)

const mappingKey = "PMI_process_mapping"

// A Job is what a rank is told about its world.
type Job struct {
	Name    string // one short word; MPICH names shared memory after it, so no two live worlds should share it
	Size    int
	Mapping string // from Mapping
	App     int    // the number of the rank's program, among those that were spawned together
}

// A Backend carries out the requests of one rank. Its methods are called one at a time, and may block.
type Backend interface {
	Init()
	// Put must make the value visible to every rank by the end of the next barrier.
	Put(key, value string) error
	// Get must not wait for a key: ranks probe for optional ones.
	Get(key string) (value string, ok bool)
	Barrier() error
	Publish(service, port string) error
	Lookup(service string) (port string, err error)
	Unpublish(service string) error
	// Spawn starts another world, in which the keys are set. Notice tells the user why a request to has failed, since
	// MPICH does not.
	Spawn(apps []job.App, keys map[string]string) error
	Notice(err error)
	Finalize()
	// Abort must end every rank, including this one: MPICH 4 waits for that, and MPICH 5 carries on.
	Abort(exitCode int, message string)
}

// Serve answers one rank. It returns nil when the rank closes its end, and an error if the rank breaks the protocol;
// the caller must then close conn, or the rank would wait for an answer.
func Serve(conn io.ReadWriter, job Job, b Backend) error {
	if job.Name == "" || len(job.Name) >= nameMax || strings.ContainsAny(job.Name, " \t\n=") {
		return fmt.Errorf("PMI: the job's name must be one word of under %d bytes, not %q", nameMax, job.Name)
	}
	s := server{in: bufio.NewReaderSize(conn, lineMax), job: job, backend: b}
	for {
		err := s.serveRequest(conn)
		if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("PMI: %w", err)
		}
	}
}

type server struct {
	in       *bufio.Reader
	job      Job
	backend  Backend
	spawning spawnRequest
}

func (s *server) serveRequest(out io.Writer) error {
	request, err := s.read()
	if err != nil {
		return err
	}
	reply, err := s.answer(request)
	if err != nil || reply == "" {
		return err
	}
	_, err = io.WriteString(out, "cmd="+reply+"\n")
	return err
}

func (s *server) read() (message, error) {
	line, err := s.in.ReadSlice('\n')
	m := message(strings.TrimSuffix(string(line), "\n"))
	for errors.Is(err, bufio.ErrBufferFull) {
		_, err = s.in.ReadSlice('\n')
	}
	return m, err
}

// answer returns the reply that follows "cmd=", or "" if none is due.
func (s *server) answer(request message) (string, error) {
	switch request.field("cmd") {
	case "init":
		if request.field("pmi_version") != "1" {
			return "response_to_init pmi_version=1 pmi_subversion=1 rc=-1", nil
		}
		s.backend.Init()
		return "response_to_init pmi_version=1 pmi_subversion=1 rc=0", nil
	case "get_maxes":
		return fmt.Sprintf("maxes rc=0 kvsname_max=%d keylen_max=%d vallen_max=%d", nameMax, keyMax, valueMax), nil
	case "get_appnum":
		return "appnum rc=0 appnum=" + strconv.Itoa(s.job.App), nil
	case "get_my_kvsname":
		return "my_kvsname rc=0 kvsname=" + s.job.Name, nil
	case "get_universe_size":
		return "universe_size rc=0 size=" + strconv.Itoa(s.job.Size), nil
	case "put":
		return "put_result " + outcome(s.put(request)), nil
	case "get":
		if value, ok := s.get(request.field("key")); ok {
			return "get_result rc=0 value=" + value, nil
		}
		return "get_result rc=-1 msg=key_not_found", nil
	case "barrier_in":
		if err := s.backend.Barrier(); err != nil {
			// MPICH 4.0 ignores a barrier's rc and goes on, and 5.0 crashes if we hang up. Both fail cleanly on a
			// reply of the wrong name, and 4.0 prints that name.
			return "barrier_failed:" + asWord(err) + " rc=-1", nil
		}
		return "barrier_out rc=0", nil
	case "finalize":
		s.backend.Finalize()
		return "finalize_ack rc=0", nil
	case "abort":
		s.abort(request)
		return "", nil
	case "publish_name":
		return "publish_result " + outcome(s.publish(request)), nil
	case "unpublish_name":
		service, _ := request.text("service")
		return "unpublish_result " + outcome(s.backend.Unpublish(service)), nil
	case "lookup_name":
		service, _ := request.text("service")
		port, err := s.backend.Lookup(service)
		if err != nil {
			return "lookup_result " + outcome(err), nil
		}
		return "lookup_result rc=0 port=" + port, nil
	}
	if request.field("mcmd") == "spawn" {
		return s.spawn()
	}
	return "", fmt.Errorf("unknown request %.80q", request)
}

func outcome(err error) string {
	if err != nil {
		return "rc=-1 msg=" + asWord(err)
	}
	return "rc=0"
}

// asWord turns an error into a field that any client can parse.
func asWord(err error) string {
	return strings.Map(func(r rune) rune {
		if r <= ' ' || r > '~' || r == '=' || r == '\\' {
			return '_'
		}
		return r
	}, fmt.Sprintf("%.200s", err))
}

func (s *server) put(request message) error {
	key := request.field("key")
	value, ok := request.text("value")
	switch {
	case key == "" || !ok:
		return errors.New("put needs a key and a value")
	case len(key) > keyMax || len(value) > valueMax || len(request) >= lineMax:
		return errors.New("key or value too long")
	}
	return s.backend.Put(key, value)
}

func (s *server) publish(request message) error {
	both, _ := request.text("service")
	service, port, ok := strings.Cut(both, " port=")
	switch {
	case service == "" || !ok:
		return errors.New("publish_name needs a service and a port")
	case len(port) > valueMax || len(request) >= lineMax:
		return errors.New("service or port too long")
	}
	return s.backend.Publish(service, port)
}

func (s *server) get(key string) (string, bool) {
	if key == mappingKey {
		// An empty mapping is legal, but MPICH 4.0 fails on it.
		return s.job.Mapping, s.job.Mapping != ""
	}
	return s.backend.Get(key)
}

func (s *server) abort(request message) {
	code, err := strconv.Atoi(request.field("exitcode"))
	if err != nil {
		code = 1
	}
	text, _ := request.text("message")
	s.backend.Abort(code, text)
}
