package status

import (
	"slices"
	"strings"

	"github.com/muster/muster/internal/job"
)

// Role is one of a job's gangs.
type Role struct {
	Name       string `json:"name"`
	Size       int    `json:"size"`
	Attempt    int    `json:"attempt"`
	Recoveries int    `json:"recoveries"`
	Healthy    bool   `json:"healthy"`
	Ready      bool   `json:"ready"`
	Diagnosis  string `json:"diagnosis"`
	Pool       *Pool  `json:"pool"`
}

// Combine makes a job's status of those of its gangs, which have these names. Its counts are their sums.
func Combine(names []string, gangs []Status) Status {
	if slices.Equal(names, []string{job.GangName}) {
		return gangs[0]
	}
	first := gangs[0]
	all := Status{
		Version: first.Version, Job: first.Job, Name: first.Name, Mode: first.Mode, Age: first.Age, Nodes: first.Nodes,
		Healthy: true, Ready: true, Ranks: []Rank{},
	}
	var diagnoses []string
	for i, g := range gangs {
		all.Roles = append(all.Roles, Role{names[i], g.Size, g.Attempt, g.Recoveries, g.Healthy, g.Ready, g.Diagnosis, g.Pool})
		all.Size, all.Attempt, all.Recoveries = all.Size+g.Size, all.Attempt+g.Attempt, all.Recoveries+g.Recoveries
		all.Healthy, all.Ready = all.Healthy && g.Healthy, all.Ready && g.Ready
		all.Ranks, diagnoses = append(all.Ranks, g.Ranks...), append(diagnoses, job.About(names[i], g.Diagnosis))
		if g.Pool != nil {
			sum := *g.Pool
			if p := all.Pool; p != nil {
				sum = Pool{p.Unfinished + sum.Unfinished, p.Submitted + sum.Submitted, p.Failed + sum.Failed}
			}
			all.Pool = &sum
		}
	}
	all.Diagnosis = strings.Join(diagnoses, "; ")
	return all
}
