package host

import (
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/host/environ"
)

// ChooseGPUs returns the variables under which a program sees only these of the GPUs that env shows, in this order.
func ChooseGPUs(env []string, indices []int) []string {
	// These choose last, and a program may read any of them. ROCR_VISIBLE_DEVICES chooses before, and so can stay.
	keys := slices.DeleteFunc([]string{"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"},
		func(key string) bool { return environ.Get(env, key) == "" })
	if len(keys) == 0 {
		keys = []string{"CUDA_VISIBLE_DEVICES"} // which HIP heeds too
		if len(numberedDevices(root(), "davinci")) > 0 {
			keys[0] = "ASCEND_RT_VISIBLE_DEVICES"
		}
	}
	for _, key := range keys {
		names := strings.FieldsFunc(environ.Get(env, key), func(r rune) bool { return r == ',' || r == ' ' })
		chosen := make([]string, len(indices))
		for i, index := range indices {
			chosen[i] = strconv.Itoa(index)
			if index < len(names) {
				chosen[i] = names[index]
			}
		}
		env = environ.With(env, key+"="+strings.Join(chosen, ","))
	}
	return env
}
