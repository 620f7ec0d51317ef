package engine

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
)

// ParseHostfile reads a host file of Open MPI ("a slots=4"), of MPICH ("a:4") or of PBS (a name once per slot).
// Names are those of ParseHosts, and repeats add up in the same way.
func ParseHostfile(r io.Reader) ([]Host, error) {
	var hosts hostSet
	lines, number := bufio.NewScanner(r), 1
	for lines.Scan() {
		for line := range strings.SplitSeq(lines.Text(), "\r") {
			// Files that were joined with cat have byte-order marks on later lines too.
			line, _, _ = strings.Cut(strings.TrimPrefix(line, "\ufeff"), "#")
			if err := hosts.addLine(line); err != nil {
				return nil, fmt.Errorf("line %d: %w", number, err)
			}
			number++
		}
	}
	if err := lines.Err(); err != nil {
		return nil, fmt.Errorf("line %d: %w", number, err)
	}
	if len(hosts.list) == 0 {
		return nil, errors.New("it names no host")
	}
	return hosts.list, nil
}

func (s *hostSet) addLine(line string) error {
	if strings.HasPrefix(line, "\xff\xfe") || strings.HasPrefix(line, "\xfe\xff") {
		return errors.New("the file is in UTF-16: save it as UTF-8")
	}
	// Open MPI allows spaces around "=".
	fields := strings.Fields(strings.ReplaceAll(line, "=", " = "))
	if len(fields) == 0 {
		return nil
	}
	pattern, slots, err := cutSlots(fields[0])
	if err != nil {
		return err
	}
	limit := 0
	for options := fields[1:]; len(options) > 0; options = options[3:] {
		if len(options) < 3 || options[1] != "=" {
			return fmt.Errorf("unexpected %q: write HOST, HOST:N or HOST slots=N", options[0])
		}
		switch key, value := options[0], options[2]; key {
		case "slots", "cpu", "count":
			if slots != 0 {
				return errors.New("the slots are given twice")
			}
			slots, err = parseSlots(value)
		case "max_slots", "max-slots":
			limit, err = parseSlots(value)
		default:
			err = fmt.Errorf("unknown option %q: write HOST, HOST:N or HOST slots=N", key)
		}
		if err != nil {
			return err
		}
	}
	if limit != 0 && slots > limit {
		return fmt.Errorf("%d slots are more than max_slots=%d", slots, limit)
	}
	if err := s.add(pattern, cmp.Or(slots, limit)); err != nil {
		return fmt.Errorf("host %q: %w", pattern, err)
	}
	return nil
}
