package engine

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

const (
	maxHosts    = 1 << 16 // names in one list or file, repeats included
	maxSlots    = 1 << 20
	maxNameSize = 320 // user@ and a DNS name
)

var errTooManyHosts = fmt.Errorf("more than %d hosts", maxHosts)

// A Host is where to start an agent.
type Host struct {
	Name  string // as ssh takes it: perhaps with user@, and an IPv6 address without brackets
	Slots int    // how many ranks it is to run; 0 if unsaid
}

// ParseHosts parses a list such as "a,n[01-04]:8,[fd00::1]:4". A host that is named again keeps its first place and
// adds up its slots, each mention without a count being one.
func ParseHosts(list string) ([]Host, error) {
	var hosts hostSet
	for _, item := range splitList(list) {
		pattern, slots, err := cutSlots(strings.TrimSpace(item))
		if err == nil {
			err = hosts.add(pattern, slots)
		}
		if err != nil {
			return nil, fmt.Errorf("host %q: %w", item, err)
		}
	}
	return hosts.list, nil
}

// splitList splits at the commas outside brackets.
func splitList(list string) []string {
	var items []string
	start, inside := 0, false
	for i, c := range list {
		switch {
		case c == '[' || c == ']':
			inside = c == '['
		case c == ',' && !inside:
			items = append(items, list[start:i])
			start = i + 1
		}
	}
	return append(items, list[start:])
}

// cutSlots takes ":4" off the end of an item, unless that is part of an IPv6 address.
func cutSlots(item string) (pattern string, slots int, err error) {
	colon := strings.LastIndexByte(item, ':')
	if _, literal := ipv6Host(item); literal || colon < 0 {
		return item, 0, nil
	}
	slots, err = parseSlots(item[colon+1:])
	return item[:colon], slots, err
}

func parseSlots(text string) (int, error) {
	slots, err := strconv.ParseUint(text, 10, 32)
	if err != nil || slots < 1 || slots > maxSlots {
		return 0, fmt.Errorf("the slot count %q is not a number from 1 to %d", text, maxSlots)
	}
	return int(slots), nil
}

// ipv6Host recognises an IPv6 address, with or without user@ and brackets, and returns it without the brackets.
func ipv6Host(text string) (name string, ok bool) {
	at := strings.LastIndexByte(text, '@') + 1
	user, host := text[:at], text[at:]
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = host[1 : len(host)-1]
	}
	addr, err := netip.ParseAddr(host)
	return user + host, err == nil && addr.Is6() && !strings.Contains(addr.Zone(), ":")
}

// A hostSet gathers hosts in the order of their first mention.
type hostSet struct {
	list     []Host
	index    map[string]int
	mentions int
}

func (s *hostSet) add(pattern string, slots int) error {
	names, err := expand(pattern)
	if err != nil {
		return err
	}
	s.mentions += len(names)
	if s.mentions > maxHosts {
		return errTooManyHosts
	}
	if s.index == nil {
		s.index = make(map[string]int)
	}
	for _, name := range names {
		if err := checkName(name); err != nil {
			return err
		}
		if i, seen := s.index[name]; seen {
			s.list[i].Slots = max(s.list[i].Slots, 1) + max(slots, 1)
		} else {
			s.index[name] = len(s.list)
			s.list = append(s.list, Host{name, slots})
		}
	}
	return nil
}

// checkName admits only what is safe as an argument of ssh, whose ProxyCommand hands the name to a shell.
func checkName(name string) error {
	user, host, hasUser := strings.Cut(name, "@")
	if !hasUser {
		host = name
	}
	switch {
	case host == "" || user == "":
		return errors.New("the name is empty")
	case host[0] == '-' || user[0] == '-':
		return errors.New("a name may not start with '-'")
	}
	punctuation := ".-_@"
	if _, literal := ipv6Host(name); literal {
		punctuation += ":%"
	}
	for _, c := range name {
		alphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		if !alphanumeric && !strings.ContainsRune(punctuation, c) {
			return fmt.Errorf("a name may not contain %q", c)
		}
	}
	return nil
}

// expand lists the names that a pattern such as r[1-2]n[08-09,12] stands for, the last bracket varying fastest.
func expand(pattern string) ([]string, error) {
	if name, literal := ipv6Host(pattern); literal {
		return []string{name}, nil
	}
	names := []string{""}
	for rest := pattern; rest != ""; {
		text, after, opened := strings.Cut(rest, "[")
		numbers := []string{""}
		rest = after
		if opened {
			ranges, after, closed := strings.Cut(rest, "]")
			if !closed {
				return nil, errors.New("a '[' is not closed")
			}
			var err error
			if numbers, err = expandRanges(ranges); err != nil {
				return nil, err
			}
			rest = after
		}
		if len(numbers) > maxHosts/len(names) {
			return nil, errTooManyHosts
		}
		longer := make([]string, 0, len(names)*len(numbers))
		for _, name := range names {
			for _, number := range numbers {
				if len(name)+len(text)+len(number) > maxNameSize {
					return nil, errors.New("the name is too long")
				}
				longer = append(longer, name+text+number)
			}
		}
		names = longer
	}
	return names, nil
}

// expandRanges lists the numbers of "08-10,12", each as wide as the start of its range.
func expandRanges(ranges string) ([]string, error) {
	var numbers []string
	for part := range strings.SplitSeq(ranges, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.ParseUint(from, 10, 63)
		last, err2 := strconv.ParseUint(to, 10, 63)
		switch {
		case err1 != nil || err2 != nil || len(from) > maxNameSize:
			return nil, fmt.Errorf("%q is not a number or a range such as 01-04", part)
		case last < first:
			return nil, fmt.Errorf("the range %s runs backwards", part)
		case last-first >= uint64(maxHosts-len(numbers)):
			return nil, errTooManyHosts
		}
		for n := first; n <= last; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(from), n))
		}
	}
	return numbers, nil
}
