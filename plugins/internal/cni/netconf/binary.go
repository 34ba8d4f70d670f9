package netconf

import (
	"bytes"
	"context"
	"debug/buildinfo"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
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

// OwnDir is the subfolder, in a folder of plugins, that has the originals whose names install has taken.
// It is there, and not in a data folder, so that it is copied and removed with the plugins.
const OwnDir = "portmap-shim.d"

// Identify returns Shim or Wrapper for any release of that plugin, whatever the file's name, and nothing for
// another file. It goes by what the linker wrote there, because asking the program could time out, and install
// would then save our binary as the original.
func Identify(path string) string {
	own, _ := debug.ReadBuildInfo()
	if info, err := buildinfo.ReadFile(path); err == nil {
		if name, ours := strings.CutPrefix(info.Path, own.Main.Path+"/plugins/"); ours {
			return name
		}
	}
	return ""
}

// Original returns the plugin that one of ours stands in for at a path.
func Original(path string) (string, error) {
	saved := filepath.Join(filepath.Dir(path), OwnDir, filepath.Base(path))
	_, err := os.Stat(saved)
	switch {
	case err == nil:
		return saved, nil
	case Identify(path) == "":
		return path, nil // uninstall has just given the name back
	}
	return "", cause.Wrap(cause.BinaryMissing, fmt.Errorf("the original of %s is gone: %w", path, err)).
		WithRemedy("install that plugin again, and then run `portmap-shim install`")
}

// boundedExec replaces invoke's own, which waits past its deadline for a script's children.
type boundedExec struct {
	invoke.DefaultExec
	result proc.Result
}

func (e *boundedExec) ExecPlugin(ctx context.Context, path string, stdin []byte, env []string) (_ []byte, err error) {
	if e.result, err = proc.Run(ctx, proc.Command{Path: path, Env: env, Stdin: stdin}); err == nil && e.result.Status != 0 {
		err = fmt.Errorf("it printed %.300q", bytes.Join(bytes.Fields(e.result.Stdout), []byte(" ")))
	}
	return e.result.Stdout, err
}
