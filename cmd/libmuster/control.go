// Command libmuster is muster's collectives as a C library, which the Python package loads. muster.h describes it.
//
//	go build -buildmode=c-shared -o libmuster.so ./cmd/libmuster
package main

/*
#include "muster.h"

void restore_process(void);
*/
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/collective/world"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

func init() {
	C.restore_process()
	collective.RaiseFileLimitOnDemand()
	// With no idle P, as on a rank that is bound to one core, Go's monitor thread keeps waking in order to take the P
	// from Python's thread. That adds a quarter to a small call.
	if runtime.GOMAXPROCS(0) == 1 && os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(2)
	}
}

func main() {}

type request struct {
	Do string // attach, close, lookup, subgroup, mesh, bridge, forget or fail

	// To attach. Env has the variables that steer collectives, as Go read the environment only when it was loaded.
	Socket, Role  string
	Rank, Attempt int
	Task          uint64
	Env           map[string]string

	Group int // the handle of the one to act on
	Name  string
	Ranks []int
	Axes  []world.Axis
	Parts []proto.Part

	Dropped []int // handles that the caller will not use again; any request may have some
}

type reply struct {
	Groups []member     `json:",omitempty"`
	Error  *proto.Error `json:",omitempty"`
}

type member struct {
	Handle int
	Name   string
	Rank   int
	Ranks  []int
}

var (
	attached atomic.Pointer[world.World]

	// A handle is never used again, so a stale one cannot reach a later world.
	handles struct {
		sync.RWMutex
		groups map[int]*world.Group
		of     map[*world.Group]int
		last   int
	}
)

func byHandle(handle int) (*world.Group, error) {
	handles.RLock()
	defer handles.RUnlock()
	if g := handles.groups[handle]; g != nil {
		return g, nil
	}
	return nil, errors.New("this group has ended: the process has left its world")
}

func describe(g *world.Group) member {
	handles.Lock()
	defer handles.Unlock()
	if handles.of == nil {
		handles.groups, handles.of = map[int]*world.Group{}, map[*world.Group]int{}
	}
	if handles.of[g] == 0 {
		handles.last++
		handles.of[g], handles.groups[handles.last] = handles.last, g
	}
	return member{handles.of[g], g.Name, g.Rank, g.Ranks}
}

func drop(dropped []int) {
	handles.Lock()
	defer handles.Unlock()
	for _, handle := range dropped {
		delete(handles.of, handles.groups[handle])
		delete(handles.groups, handle)
	}
}

//export muster_control
func muster_control(text *C.char) *C.char {
	var r request
	var groups []*world.Group
	err := json.Unmarshal([]byte(C.GoString(text)), &r)
	if err == nil {
		groups, err = r.serve()
	}
	if err != nil {
		return encode(reply{Error: failure(err)})
	}
	var result reply
	for _, g := range slices.DeleteFunc(groups, func(g *world.Group) bool { return g == nil }) {
		result.Groups = append(result.Groups, describe(g))
	}
	return encode(result)
}

func (r request) serve() ([]*world.Group, error) {
	drop(r.Dropped)
	switch r.Do {
	case "attach":
		return r.attach()
	case "close":
		detach()
		return nil, nil
	}
	g, err := byHandle(r.Group)
	if err != nil {
		return nil, err
	}
	switch r.Do {
	case "lookup":
		return []*world.Group{g.World.Lookup(r.Name)}, nil
	case "subgroup":
		g, err = g.Subgroup(r.Name, r.Ranks)
		return []*world.Group{g}, err
	case "mesh":
		return g.Mesh(r.Axes)
	case "bridge":
		g, err = g.World.Bridge(context.Background(), r.Name, r.Parts)
		return []*world.Group{g}, err
	case "forget":
		g.Forget()
		return nil, nil
	case "fail":
		g.World.FailTask()
		return nil, nil
	}
	return nil, fmt.Errorf("there is no request %q", r.Do)
}

func (r request) attach() ([]*world.Group, error) {
	detach()
	self := job.Process{Role: r.Role, Rank: r.Rank, Incarnation: r.Attempt}
	w, err := world.Attach(context.Background(), r.Socket, self, r.Env)
	if err != nil {
		return nil, err
	}
	w.BeginTask(r.Task)
	if err := w.Listen(context.Background()); err != nil {
		w.Close()
		return nil, err
	}
	attached.Store(w)
	return []*world.Group{w.All()}, nil
}

func detach() {
	handles.Lock()
	handles.groups, handles.of = nil, nil
	handles.Unlock()
	if w := attached.Swap(nil); w != nil {
		w.Close()
	}
}

//export muster_task
func muster_task(number C.uint64_t) {
	switch w := attached.Load(); {
	case w == nil:
	case number == 0:
		w.EndTask()
	default:
		w.BeginTask(uint64(number))
	}
}

func failure(err error) *proto.Error {
	reply, known := errors.AsType[proto.Error](err)
	if !known {
		reply.Kind = proto.KindRefused
	}
	reply.Message = err.Error()
	return &reply
}

func encode(value any) *C.char {
	text, _ := json.Marshal(value) // plain data
	return C.CString(string(text))
}
