package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/kballard/go-shellquote"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/job"
)

// describedRole is one --role.
type describedRole struct {
	name  string
	ranks int
	words []string // of its command, if it has one
}

func (f *jobFlags) roleFlags(command *cobra.Command) {
	flags := command.Flags()
	flags.Var(&value{kind: "'NAME=COUNT [COMMAND]'", parse: f.parseRole}, "role", "a gang of its own, in place of -n; may be repeated")
	flags.Var(text(&f.Until, "NAME"), "until", "end the job when this role has ended (default when all have)")
}

func (f *jobFlags) parseRole(text string) (err error) {
	head, command := strings.TrimSpace(text), ""
	if i := strings.IndexFunc(head, unicode.IsSpace); i >= 0 {
		head, command = head[:i], head[i:]
	}
	name, count, found := strings.Cut(head, "=")
	if !found {
		return errors.New("give NAME=COUNT, and perhaps a command, as in 'trainer=4 train.py'")
	}
	if err := job.CheckRoleName(name); err != nil {
		return err
	}
	role := describedRole{name: name}
	if number(&role.ranks, 1, job.MaxRanks).Set(count) != nil {
		return fmt.Errorf("the count of role %s is a number from 1 to %d, not %q", name, job.MaxRanks, count)
	}
	if role.words, err = shellquote.Split(command); err != nil {
		return fmt.Errorf("the command of role %s has an %s", name, strings.ToLower(err.Error()))
	}
	switch {
	case slices.ContainsFunc(f.described, func(earlier describedRole) bool { return earlier.name == name }):
		return fmt.Errorf("there is a role %s already", name)
	case f.Role(name) != nil:
		return fmt.Errorf("%q is the role of the driver: choose another name", name)
	case len(f.described) == job.MaxRoles:
		return fmt.Errorf("a job has at most %d roles", job.MaxRoles)
	}
	f.described = append(f.described, role)
	return nil
}

// makeRoles puts the gangs that --role describes in the place of the one that the job had.
func (f *jobFlags) makeRoles(given func(flag string) bool) error {
	if f.described != nil {
		if given("ranks") {
			return errors.New("--role and -n cannot be used together: each role has a count of its own")
		}
		gangs := make([]job.Role, len(f.described))
		for i, described := range f.described {
			gangs[i] = job.Role{Name: described.name, Kind: job.Program, Ranks: described.ranks, MaxRestarts: f.Gang().MaxRestarts}
			if len(described.words) == 0 && f.Gang().Kind == job.Workers {
				gangs[i].Kind, gangs[i].MaxRestarts = job.Workers, 0
			}
		}
		f.Roles = slices.Replace(f.Roles, 0, 1, gangs...)
		if f.Stdin.Role == job.GangName {
			f.Stdin.Role = f.Gang().Name
		}
	}
	if given("max-restarts") && !slices.ContainsFunc(f.Roles, func(r job.Role) bool { return r.Kind == job.Program }) {
		return errors.New("--max-restarts is for a role with a command: a pool's driver calls restart() or repair()")
	}
	if f.Ranks() > job.MaxRanks {
		return fmt.Errorf("the roles have %d ranks: a job has at most %d", f.Ranks(), job.MaxRanks)
	}
	if f.Until == "" {
		return nil
	}
	if !f.HasRoles() {
		return errors.New("--until needs --role")
	}
	last, err := f.FindGang(f.Until)
	if err == nil && last.Kind == job.Workers {
		err = fmt.Errorf("role %s is a pool, which does not end by itself", last.Name)
	}
	if err != nil {
		return fmt.Errorf("--until: %w", err)
	}
	return nil
}

// commands lists what each role is to run. args is the driver, or else for every gang without a command of its own.
func (f *jobFlags) commands(args []string) (map[string][]string, error) {
	commands := map[string][]string{}
	for _, described := range f.described {
		if len(described.words) > 0 {
			commands[described.name] = described.words
		}
	}
	takers := slices.DeleteFunc(f.Gangs(), func(r job.Role) bool { return commands[r.Name] != nil })
	if driver := f.Driver(); driver != nil {
		takers = []job.Role{*driver}
	}
	if len(takers) == 0 && len(args) > 0 {
		return nil, fmt.Errorf("every role has a command of its own, so nothing would run %q", args[0])
	}
	for _, role := range takers {
		switch {
		case len(args) > 0:
			commands[role.Name] = args
		case role.Kind == job.Program && f.HasRoles():
			return nil, fmt.Errorf("name a program to run, as role %s has no command of its own", role.Name)
		case role.Kind != job.Workers: // whose driver names it
			return nil, errors.New("name a program to run")
		}
	}
	return commands, nil
}
