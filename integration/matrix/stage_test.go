//go:build matrix

package matrix

import (
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

var stories = flag.String("stories", "", "run only the stories that match, on each system")

// suite is a package of stories below this one.
type suite struct {
	pkg string
	// skip matches the stories to leave out.
	skip string
}

// allPassed is the last line of a run in which no story failed.
const allPassed = "No story failed."

// stage makes a folder that the testbed takes for a checkout with its binaries
// built. The script "run" in it runs the suites.
func stage(t *testing.T, goarch string, suites ...suite) (dir string) {
	t.Helper()
	dir = filepath.Join(t.TempDir(), "checkout")
	compile(t, goarch, "scripts/build.sh", dir+"/bin")
	compile(t, goarch, "go", "build", "-trimpath", "-ldflags=-s -w", "-o", dir+"/.tools/cni/", "github.com/containernetworking/plugins/plugins/meta/portmap")

	script := "export PATH=/usr/sbin:/usr/bin " + testbed.PrebuiltVariable + "=1\nuname -srm\n"
	for _, s := range suites {
		compile(t, goarch, "go", "test", "-c", "-tags=matrix", "-vet=off", "-trimpath", "-ldflags=-s -w", "-o", dir+"/", "./integration/matrix/"+s.pkg)
		script += fmt.Sprintf("./%s.test -test.v -test.timeout=30m -test.run='%s' -test.skip='%s' || failed=1\n", s.pkg, *stories, s.skip)
	}
	script += fmt.Sprintf("[ $failed ] || echo %q\n", allPassed)
	must(t, os.WriteFile(dir+"/run", []byte(script), 0o644))
	must(t, os.WriteFile(dir+"/go.mod", nil, 0o644))
	return dir
}

// judge shows what a command that runs a staged script prints, and returns it.
func judge(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var said strings.Builder
	cmd.Stdout = io.MultiWriter(&said, t.Output())
	cmd.Stderr = cmd.Stdout
	must(t, cmd.Run())
	t.Log("processor time:", (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Round(time.Second))
	expectLine(t, said.String(), "--- PASS")
	expectLine(t, said.String(), allPassed)
	return said.String()
}

func expectLine(t *testing.T, text, start string) {
	t.Helper()
	if !strings.Contains("\n"+text, "\n"+start) {
		t.Errorf("no line starts with %q", start)
	}
}

// compile runs a build command at the root of the source tree.
func compile(t *testing.T, goarch string, words ...string) {
	t.Helper()
	run(t, testbed.Checkout(), append([]string{"env", "CGO_ENABLED=0", "GOARCH=" + goarch}, words...)...)
}

// run returns the output of a command that must succeed.
func run(t *testing.T, dir string, words ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), words[0], words[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

// sh is run for a bash script and its arguments.
func sh(t *testing.T, dir, script string, arguments ...string) {
	t.Helper()
	run(t, dir, append([]string{"bash", "-euo", "pipefail", "-c", "PATH=$PATH:/usr/sbin\n" + script, "bash"}, arguments...)...)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
