package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/wire"
)

func versionCommand() *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Print the version and its commit", Args: cobra.NoArgs, Run: func(*cobra.Command, []string) {
		fmt.Println(versionLine())
	}}
}

// addVersionFlag does without cobra's own, whose text can be set only by a template: those make the binary much larger.
func addVersionFlag(root *cobra.Command) {
	asked := root.Flags().Bool("version", false, "print the version and its commit")
	root.RunE = func(*cobra.Command, []string) error {
		if !*asked {
			return root.Help()
		}
		fmt.Println(versionLine())
		return nil
	}
}

func versionLine() string {
	return fmt.Sprintf("muster %s, protocol %d, %s %s/%s", buildVersion(), wire.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

func buildVersion() string {
	build, _ := debug.ReadBuildInfo()
	return describeBuild(build)
}

// describeBuild adds the commit where Go saw a checkout. Otherwise, as after `go install …@latest`, the version is a
// tag, or ends with the commit.
func describeBuild(build *debug.BuildInfo) string {
	if build == nil || build.Main.Version == "(devel)" {
		return "(built without a record of its commit)"
	}
	for _, setting := range build.Settings {
		if setting.Key == "vcs.revision" {
			return build.Main.Version + ", commit " + setting.Value
		}
	}
	return build.Main.Version
}
