package muster

import (
	"github.com/muster/muster/internal/wire/client"
)

// Role is the name of this rank's role, which is "default" in a job without --role. It is empty in a process that muster
// did not start as a rank.
func Role() string {
	if _, inside := client.Inside(); !inside {
		return ""
	}
	return client.Self().Role
}
