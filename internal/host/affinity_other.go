//go:build !linux

package host

import "errors"

func affinity() ([]int, error) {
	return nil, errors.New("binding to CPUs needs Linux")
}
