package agent

import "github.com/muster/muster/internal/framework/hook"

func (a *Agent) hook() hook.Folder { return hook.In(a.scratch()) }

// hookEnv has the Python of a rank load the hook.
func (a *Agent) hookEnv(env []string) []string {
	if a.Spec.NoInspect {
		return hook.Without(env)
	}
	return a.hook().Env(env)
}

// writeHook runs off the loop. If it fails, the ranks run without the hook.
func (a *Agent) writeHook() {
	if a.Spec.NoInspect {
		return
	}
	if err := a.hook().Write(); err != nil {
		a.Log.Debug("hook", "node", a.Node, "error", err)
	}
}
