// Package dist_test runs the product as it reaches a user: built from a copy of the
// source, by `go install`, and, with the build tag e2e, from the archives and packages.
package dist_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// scratchVariable names a folder that the tests share with their nodes.
const scratchVariable = "DIST_SCRATCH"

func TestMain(m *testing.M) {
	if !testbed.Inside() {
		dir, err := os.MkdirTemp("/tmp", "portmap-shim-dist")
		if err != nil {
			panic(err)
		}
		defer os.RemoveAll(dir)
		os.Setenv(scratchVariable, dir)
	}
	m.Run()
}

func scratch(name string) string { return os.Getenv(scratchVariable) + "/" + name }

// prelude gives a script `copy_source FOLDER`, which copies the source as it is now and
// goes there, and `commit`, which makes the same commit of it every time.
const prelude = `set -euo pipefail
unset VERSION COMMIT SOURCE_DATE_EPOCH
export GIT_CONFIG_GLOBAL=/dev/null GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@localhost,DATE=2026-01-02T03:04:05Z}
copy_source() {
	mkdir -p "$1"
	(cd "$CHECKOUT"; cp -R go.mod go.sum LICENSE Makefile conf pkg plugins scripts "$1")
	cd "$1"
}
commit() { git init -q -b main; git add -A; git commit -q --allow-empty -m source; }
`

// outside runs a script on this machine, where Go has its caches, and returns what it printed.
func outside(script string) (string, error) {
	cmd := exec.Command("bash", "-c", prelude+script)
	cmd.Env = append(os.Environ(), "CHECKOUT="+testbed.Checkout())
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w from: %s\n%s%s", err, script, stdout, &stderr)
	}
	return strings.TrimSpace(string(stdout)), err
}

func mustOutside(t *testing.T, script string) string {
	t.Helper()
	stdout, err := outside(script)
	if err != nil {
		t.Fatal(err)
	}
	return stdout
}

// runsTheMainJob installs from a folder, on a node that has neither the checkout nor its binaries.
func runsTheMainJob(n *testbed.Node, dir, version string) {
	d := n.DeployStock()
	n.Sh("umount -l " + testbed.ProductDir + " " + testbed.CheckoutDir)
	for _, name := range []string{"portmap-shim", "iptables-shim", "portmap-shim-agent"} {
		n.Contains(n.Sh(dir+"/"+name+" --version"), name+" "+version+" ")
	}
	n.Sh(dir + "/portmap-shim install --wrap firewall --conf-dir " + testbed.DeployedConfDir)
	d.ForwardsThroughShim()
}

func TestMainJobAfterGoInstallFromAGitURL(t *testing.T) {
	if !testbed.Inside() {
		// Git may use only files, and the other modules come from this machine's cache.
		mustOutside(t, `copy_source `+scratch("origin")+`; commit; git tag v0.3.0; go mod download; module=$(go list -m); cd /
			export GOPROXY=file://$(go env GOMODCACHE)/cache/download PATH=$(go env GOROOT)/bin:$PATH
			export GOPRIVATE=$module GONOPROXY=$module GOSUMDB=off GOMODCACHE=`+scratch("modules")+` GOBIN=`+scratch("gobin")+`
			export GIT_ALLOW_PROTOCOL=file GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://`+scratch("origin")+`.insteadOf GIT_CONFIG_VALUE_0=https://$module
			CGO_ENABLED=0 go install -modcacherw -trimpath $module/plugins/{portmap-shim,iptables-shim,portmap-shim-agent}@v0.3.0`)
	}
	testbed.Run(t, func(n *testbed.Node) { runsTheMainJob(n, scratch("gobin"), "v0.3.0") })
}

func TestBuildIsStampedWithItsReleaseAndCommit(t *testing.T) {
	t.Parallel()
	dir := scratch("stamped/source")
	mustOutside(t, "copy_source "+dir)
	for _, step := range []struct{ change, want string }{
		{"(cd ..; commit)", "v0.0.0 unknown"},
		{"commit; commit", "v0.0.0+2.gSHORT HEAD"},
		{"git tag v1.2.0-rc1", "v1.2.0-rc1 HEAD"},
		{"commit; echo >>LICENSE", "v1.2.0-rc1+1.gSHORT HEAD-dirty"},
		{"export VERSION=v9.0.0 COMMIT=given", "v9.0.0 given"},
	} {
		got := mustOutside(t, "cd "+dir+"; "+step.change+`; . scripts/release.sh; head=$(git rev-parse HEAD)
			echo $VERSION $COMMIT | sed "s/$head/HEAD/; s/${head:0:7}/SHORT/"`)
		if got != step.want {
			t.Errorf("after %q: got %q, want %q", step.change, got, step.want)
		}
	}
	got := mustOutside(t, "cd "+dir+`; VERSION=v9.0.0 make --silent build; make --silent --question build; bin/portmap-shim version | sed "s/$(git rev-parse HEAD)/HEAD/"`)
	if want := "portmap-shim v9.0.0 (commit HEAD-dirty)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if _, err := outside("VERSION='1 -X a=b' " + dir + "/scripts/build.sh " + dir); err == nil || !strings.Contains(err.Error(), "must be like v1.2.0") {
		t.Errorf("a bad VERSION gave %v", err)
	}
}

func TestMakeInstall(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		// The binaries are built, and a node has no Go.
		n.Sh("make -C " + testbed.CheckoutDir + " --assume-old=build install ARGS='--conf-dir " + testbed.DeployedConfDir + "'")
		d.ForwardsThroughShim()
	})
}
