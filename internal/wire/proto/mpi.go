package proto

import (
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// These requests span the MPI worlds of a job. An agent makes them for a rank that speaks PMI-1 or PMIx.
func init() {
	wire.Register(DescribeWorld{}, job.MPIWorld{}, GetInWorld{}, Fence{}, Fenced{}, Publish{}, Lookup{}, Unpublish{}, Spawn{})
}

type (
	// DescribeWorld replies with a job.MPIWorld.
	DescribeWorld struct{ World int }
	// GetInWorld is a Get in the PMISpace of another world.
	GetInWorld struct {
		World int
		Key   []byte
		Now   bool `json:",omitempty"`
	}
	// Fence replies with Fenced when all the Members have asked with the same Tag. It is a barrier that need not be one
	// world's, and costs a message for each rank.
	Fence struct {
		Tag     []byte
		Members []job.MPIRanks // in ascending order
	}
	// Fenced has a number that is the same for all the members, and that no other fence of the job gets.
	Fenced struct{ Number int }

	// Publish gives a name the body as its value, until the publisher's world ends. A name that is taken is refused.
	// With Once, the first Lookup removes the name, and a Publish waits for that.
	Publish struct {
		Name []byte
		Once bool `json:",omitempty"`
	}
	// Lookup replies with a name's value as its body.
	Lookup struct {
		Name []byte
		Wait bool `json:",omitempty"`
	}
	// Unpublish removes a name that the rank's world has published.
	Unpublish struct{ Name []byte }

	// Spawn adds a gang to the job, with Keys in its PMISpace, and replies with its job.MPIWorld.
	Spawn struct {
		Apps []job.App
		Keys map[string]string `json:",omitempty"`
	}
)

// MPIRequest is any of the requests above.
type MPIRequest interface{ spansWorlds() }

func (DescribeWorld) spansWorlds() {}
func (GetInWorld) spansWorlds()    {}
func (Fence) spansWorlds()         {}
func (Publish) spansWorlds()       {}
func (Lookup) spansWorlds()        {}
func (Unpublish) spansWorlds()     {}
func (Spawn) spansWorlds()         {}
