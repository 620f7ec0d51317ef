package main

import (
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/host"
)

// checkLimits comes before every command. Those that act on a live job or inside one need little, and are not refused.
func checkLimits(command *cobra.Command, _ []string) error {
	switch command.Name() {
	case "run", "drive", "serve", "torchrun", "msrun", "trtllm-llmapi-launch":
		return failed(host.CheckLimits())
	}
	return nil
}
