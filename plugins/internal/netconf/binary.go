package netconf

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
)

// Find returns the path of a plugin, as a runtime finds it.
func Find(pluginType string, folders []string) (path string, ok bool) {
	for _, folder := range folders {
		path = filepath.Join(folder, pluginType)
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && filepath.Base(path) == pluginType {
			return path, true
		}
	}
	return "", false
}

// Versions asks a plugin which CNI versions it speaks.
func Versions(ctx context.Context, path string) ([]string, error) {
	result, err := ask(ctx, proc.Command{Path: path, Env: []string{"CNI_COMMAND=VERSION"}, Stdin: []byte(`{"cniVersion":"1.1.0"}`)})
	var answer struct{ SupportedVersions []string }
	if err == nil && (result.Status != 0 || json.Unmarshal(result.Stdout, &answer) != nil) {
		err = fmt.Errorf("it printed %.80q", result.Stdout)
	}
	if err != nil {
		return nil, cause.Wrap(cause.BinaryBroken, fmt.Errorf("%s does not answer VERSION: %w", filepath.Base(path), err)).
			WithEvidence(cause.Evidence{Path: path, ExitStatus: result.Status, Stderr: string(result.Stderr)})
	}
	return answer.SupportedVersions, nil
}

// IsShim reports whether a plugin is some release of portmap-shim, whatever its name.
func IsShim(ctx context.Context, path string) bool {
	result, _ := ask(ctx, proc.Command{Path: path, Args: []string{"version"}})
	return bytes.HasPrefix(result.Stdout, []byte(Shim+" "))
}

func ask(ctx context.Context, command proc.Command) (proc.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	return proc.Run(ctx, command)
}
