package pmix

import (
	"context"
	"errors"
	"slices"
)

// namePrefix keeps these names from those of PMI-1, whose values are plain text.
const namePrefix = "pmix/"

// publishOptions come in one list with the names. Every name is visible in the whole job, whatever its range.
var publishOptions = []string{"pmix.range", "pmix.persist", "pmix.timeout", "pmix.euid", "pmix.egid"}

func (c *client) publish(d *decoder) answer {
	const untilFirstRead = 1
	d.field().number(4) // the user
	entries := d.infos()
	once := entries.find("pmix.persist").number == untilFirstRead
	return acts(func(ctx context.Context) error {
		for _, entry := range entries {
			if slices.Contains(publishOptions, entry.key) {
				continue
			}
			// The value is what a lookup replies with.
			value := encoder{}.proc(proc{Namespace(c.world.Job, c.world.Number), uint32(c.rank)}).string(entry.key)
			if err := c.backend.Publish(ctx, namePrefix+entry.key, append(value, entry.encoded...), once); err != nil {
				return err
			}
		}
		return nil
	}).within(entries)
}

func (d *decoder) namesAndOptions() ([]string, infos) {
	d.field().number(4) // the user
	names := repeated(d, d.field().native(), func() string { return namePrefix + d.field().string() })
	return names, d.infos()
}

func (c *client) lookup(d *decoder) answer {
	names, options := d.namesAndOptions()
	wait := options.find("pmix.wait").key != ""
	return answer(func(ctx context.Context) (encoder, error) {
		var found [][]byte
		for _, name := range names {
			value, err := c.backend.Lookup(ctx, name, wait)
			if err == nil {
				found = append(found, value)
			} else if !errors.Is(err, ErrAbsent) {
				return nil, err
			}
		}
		if found == nil {
			return nil, ErrAbsent
		}
		return append(success.encode().list(len(found)), slices.Concat(found...)...), nil
	}).within(options)
}

func (c *client) unpublish(d *decoder) answer {
	names, _ := d.namesAndOptions()
	return acts(func(ctx context.Context) (err error) {
		if len(names) == 0 {
			return unsupportedError{"removing all names at once"}
		}
		for _, name := range names {
			err = errors.Join(err, c.backend.Unpublish(ctx, name))
		}
		return err
	})
}
