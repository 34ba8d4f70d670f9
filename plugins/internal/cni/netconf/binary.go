package netconf

import (
	"context"
	"debug/buildinfo"
	"fmt"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
)

// Find returns the path of a plugin, as a runtime finds it.
func Find(pluginType string, folders []string) (path string, ok bool) {
	path, err := invoke.FindInPath(pluginType, folders)
	return path, err == nil
}

// Versions asks a plugin which CNI versions it supports.
func Versions(ctx context.Context, path string) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	var exec boundedExec
	info, err := invoke.GetVersionInfo(ctx, path, &exec)
	if err != nil {
		return nil, cause.Wrap(cause.BinaryBroken, fmt.Errorf("%s does not answer VERSION: %w", filepath.Base(path), err)).
			WithEvidence(cause.Evidence{Path: path, ExitStatus: exec.result.Status, Stderr: string(exec.result.Stderr)})
	}
	return info.SupportedVersions(), nil
}

// IsShim reports whether a file is some release of portmap-shim, whatever its name.
// It goes by what the linker wrote there, because asking the program could time
// out, and after a wrong "no" install would save our binary as the original.
func IsShim(path string) bool {
	own, _ := debug.ReadBuildInfo()
	info, err := buildinfo.ReadFile(path)
	return err == nil && info.Path == own.Main.Path+"/plugins/"+Shim
}

// boundedExec replaces invoke's own, which waits past its deadline for a script's children.
type boundedExec struct {
	invoke.DefaultExec
	result proc.Result
}

func (e *boundedExec) ExecPlugin(ctx context.Context, path string, stdin []byte, env []string) (_ []byte, err error) {
	if e.result, err = proc.Run(ctx, proc.Command{Path: path, Env: env, Stdin: stdin}); err == nil && e.result.Status != 0 {
		err = fmt.Errorf("it printed %.80q", e.result.Stdout)
	}
	return e.result.Stdout, err
}
