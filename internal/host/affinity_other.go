//go:build !linux

package host

import "errors"

func Affinity() ([]int, error) {
	return nil, errors.New("binding to CPUs needs Linux")
}
