package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/launch/engine"
)

const flashInferBase = "FLASHINFER_WORKSPACE_BASE"

// flashInferWorkspace gives this rank a folder of its own for the kernels that FlashInfer compiles, as concurrent
// writers spoil a shared one. The folders and their locks are those of TensorRT-LLM's launcher, so both can use one
// cache.
func flashInferWorkspace(place engine.Placement) (env []string, release func(), err error) {
	root, moved := flashInferRoot()
	if base := os.Getenv(flashInferBase); base != "" && base != root {
		return nil, func() {}, nil
	}
	alone := place.Count == 1 && os.Getenv("PMI_RANK") == "" && os.Getenv("PMI_ID") == ""
	if alone || os.Getenv("TRTLLM_FLASHINFER_WORKSPACE_PER_PROCESS") == "0" {
		if moved {
			env = []string{flashInferBase + "=" + root}
		}
		return env, func() {}, nil
	}

	folder, release, err := lockWorkspace(root, place.Index, place.Count)
	if err != nil {
		fmt.Fprintf(os.Stderr, "muster: rank %d keeps FlashInfer's kernels only for this job: %v\n", place.Index, err)
		if folder, err = os.MkdirTemp("", fmt.Sprintf("trtllm-flashinfer-rank-%d.", place.Index)); err != nil {
			return nil, nil, fmt.Errorf("no folder for FlashInfer: %w", err)
		}
		release = func() { os.RemoveAll(folder) }
	}
	return []string{flashInferBase + "=" + folder, "TRTLLM_FLASHINFER_WORKSPACE_MANAGED=1"}, release, nil
}

// flashInferRoot is empty if there is no home folder. moved says that the user chose it.
func flashInferRoot() (root string, moved bool) {
	cache, home := os.Getenv("TRTLLM_CACHE_DIR"), os.Getenv("HOME")
	if home != "" && (cache == "~" || strings.HasPrefix(cache, "~/")) {
		cache = home + cache[1:]
	}
	switch {
	case cache != "":
		return strings.TrimSuffix(cache, "/") + "/flashinfer", true
	case home != "":
		return home + "/.cache/tensorrt_llm/flashinfer", false
	}
	return "", false
}

// lockWorkspace takes the first of the folders rank, rank+size, ... that no other job holds.
func lockWorkspace(root string, rank, size int) (folder string, release func(), err error) {
	if root == "" {
		return "", nil, errors.New("HOME is not set")
	}
	for slot := rank; ; slot += size {
		folder = filepath.Join(root, "rank-"+strconv.Itoa(slot))
		if err := os.MkdirAll(folder, 0o777); err != nil {
			return "", nil, err
		}
		lock, err := os.OpenFile(filepath.Join(folder, ".lock"), os.O_WRONLY|os.O_CREATE, 0o666)
		if err != nil {
			return "", nil, err
		}
		if err = syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err == nil {
			return folder, func() { lock.Close() }, nil
		}
		lock.Close()
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return "", nil, fmt.Errorf("locking %s: %w", lock.Name(), err)
		}
	}
}
