//go:build e2e

// Package e2e tests the product under real runtimes, Kubernetes and systemd. Run it
// with `make e2e`, which fetches the runtimes that the tests are named after.
package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	confinedVariable = "E2E_CONFINED"
	cgroupRoot       = "/sys/fs/cgroup"
)

// TestMain adds what the testbed does not isolate and runtimes use: cgroups, IPC
// and the host name. Cgroups outlive their namespace, so this process stays
// outside to remove them.
func TestMain(m *testing.M) {
	listing := slices.ContainsFunc(os.Args, func(arg string) bool { return strings.HasPrefix(arg, "-test.list") })
	if listing || os.Getenv(confinedVariable) != "" {
		m.Run()
		return
	}
	if err := runConfined(); err != nil {
		log.Fatal(err)
	}
}

func runConfined() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE)
	defer stop()
	all, err := hierarchies()
	if err != nil {
		return err
	}
	var cgroups []string
	defer func() { err = errors.Join(err, removeCgroups(cgroups)) }()
	for _, h := range all {
		// Below the present cgroup, so that its limits hold for the tests too.
		dir, err := os.MkdirTemp(filepath.Join(h.mountPoint, h.current), "portmap-shim-e2e-")
		if err != nil {
			return fmt.Errorf("the runtimes need root and writable cgroups: %w", err)
		}
		cgroups = append(cgroups, dir)
		if err := os.Chmod(dir, 0o755); err != nil { // a rootless runtime reads it
			return err
		}
	}
	// A new cpuset of cgroup v1 has no CPU and no memory until it is given some.
	const enter = `for dir in $0; do
			for set in cpuset.cpus cpuset.mems; do [ ! -e $dir/$set ] || cat $dir/../$set >$dir/$set; done
			echo $$ >$dir/cgroup.procs
		done
		exec unshare --cgroup --ipc --uts --pid --fork --mount-proc --kill-child "$@"`
	cmd := exec.CommandContext(ctx, "sh", append([]string{"-ec", enter, strings.Join(cgroups, " ")}, os.Args...)...)
	cmd.Env = append(os.Environ(), confinedVariable+"=1")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

// hierarchy is one line of /proc/self/cgroup.
type hierarchy struct {
	// controllers is empty for cgroup v2.
	controllers, mountPoint, current string
}

func hierarchies() (all []hierarchy, err error) {
	text, err := os.ReadFile("/proc/self/cgroup")
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	if err != nil {
		return nil, err
	}
	for _, line := range lines {
		fields := strings.SplitN(line, ":", 3)
		folder := strings.TrimPrefix(fields[1], "name=")
		if folder == "" && len(lines) > 1 {
			folder = "unified"
		}
		all = append(all, hierarchy{fields[1], filepath.Join(cgroupRoot, folder), fields[2]})
	}
	return all, nil
}

func removeCgroups(roots []string) (failures error) {
	var dirs []string
	for _, root := range roots {
		failures = errors.Join(failures, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return err
		}))
	}
	deadline := time.Now().Add(patience)
	for _, dir := range slices.Backward(dirs) {
		err := os.Remove(dir)
		for errors.Is(err, syscall.EBUSY) && time.Now().Before(deadline) { // killed processes take a moment to leave
			time.Sleep(pause)
			err = os.Remove(dir)
		}
		failures = errors.Join(failures, err)
	}
	return failures
}
