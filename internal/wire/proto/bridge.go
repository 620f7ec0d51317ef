package proto

import (
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

func init() { wire.Register(Bridge{}, Bridged{}, Formed{}, Retire{}) }

// A rank opens a connection for each bridge, on which it is no rank until it has sent Bridge. From then on Locate,
// Waiting, Left, Interrupt and the store's LinksSpace are the bridge's, and their ranks are positions in it.
type (
	// Bridge makes the client a member of a group across roles. The reply is Bridged, at once.
	Bridge struct {
		Name  string
		Self  job.Process
		Parts []Part
	}
	// Part is some ranks of a role, in order, or with nil all of them.
	Part struct {
		Role  string
		Ranks []int
	}
	// Bridged has the client's position, which is job.Nobody if it has none.
	Bridged struct{ Rank, Size int }
	// Formed tells each member, with Call 0, that all have come. Until then Locate fails, and says who has not.
	Formed struct{}
	// Retire says that a member is out of step with the others, and will make the bridge again. The reply is OK. The
	// others get it with Call 0, so that they do the same.
	Retire struct{}
)
