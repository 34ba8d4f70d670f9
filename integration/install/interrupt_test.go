package install_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// Creating a file is not here, but one of these follows it.
const fileChangingCalls = "/^(p?write(64)?|f?truncate|f?ch(mod|own)(at)?|(rename|link|symlink|unlink|mkdir)(at2?)?|setxattr)$"

// A host root keeps the work on one thread, and it is by thread that strace counts calls.
const onOneThread = " --host-root /"

// The scripts that give stock portmap its form.
const (
	stockIsAFile = "cp " + binDir + "/cni " + portmap
	stockIsALink = "ln -sf cni " + portmap
)

var tracedCall = regexp.MustCompile(`(?m)^(\d+) +(\w+)\((.*)$`)

func (n node) trace(line string, flags ...string) testbed.Reply {
	strace := append([]string{"strace", "-f", "-b", "execve", "-o", "/run/trace", "-e", "trace=" + fileChangingCalls}, flags...)
	return n.try(line+onOneThread, testbed.Via(strace...))
}

// killPoints runs a command, and returns strace's words for a kill before each call that changed a file.
func (n node) killPoints(line string) (points []string) {
	n.trace(line).OK()
	counts, written := map[string]int{}, ""
	for _, call := range tracedCall.FindAllStringSubmatch(n.Text("/run/trace"), -1) {
		thread, name, rest := call[1], call[2], call[3]
		counts[thread+name]++
		point := fmt.Sprintf("inject=%s:signal=KILL:when=%d", name, counts[thread+name])
		// A binary is copied in hundreds of writes, of which the first stands for all.
		descriptor, _, _ := strings.Cut(rest, ",")
		repeated := name == "write" && written == name+descriptor
		written = name + descriptor
		if !repeated && !strings.Contains(rest, " = -1 E") && !slices.Contains(points, point) {
			points = append(points, point)
		}
	}
	return points
}

// isWorking checks that a runtime loads just the one network, and can run all its plugins.
func (n node) isWorking(when string) {
	n.Helper()
	files, err := libcni.ConfFiles(confDir, []string{".conf", ".conflist", ".json"})
	n.Must(err)
	testbed.Equal(n.Node, when+", the conflists", strings.Join(files, " "), conflist)
	for _, file := range files {
		list, err := libcni.NetworkConfFromFile(file)
		if err == nil {
			_, err = libcni.NewCNIConfig([]string{binDir}, nil).ValidateNetworkList(n.Context(), list)
		}
		if err != nil {
			n.Fatalf("%s, %s: %v", when, file, err)
		}
	}
}

// trimConflist drops the spaces that a kill between an edit's write and its truncation leaves at the end.
func (n node) trimConflist() {
	n.Must(os.WriteFile(conflist, []byte(strings.TrimRight(n.Text(conflist), " ")), 0))
}

// killAtEveryStep kills a command at each of its steps. Whatever that leaves must work,
// the same command must finish it, and a purge must give back the node as it was.
func killAtEveryStep(t *testing.T, makeStock, line string, setUp ...func(node)) {
	run(t, func(n node) {
		n.WriteFile(binDir+"/cni", multiCall, 0o755)
		n.Sh(makeStock + "; rm " + binDir + "/ptp")
		untouched := n.Tree()
		for _, earlier := range setUp {
			earlier(n)
		}
		copyTree := func(from, to string) { n.Sh("rm -rf " + to + "; cp -a " + from + " " + to) }
		copyTree("/opt/cni", "/opt/start")
		points := n.killPoints(line)
		finished := n.Tree()

		seen := map[string]bool{}
		for _, point := range points {
			copyTree("/opt/start", "/opt/cni")
			n.trace(line, "-e", point)
			left := n.Tree()
			if seen[left] {
				continue
			}
			seen[left] = true
			n.isWorking("after " + point)
			copyTree("/opt/cni", "/opt/killed")
			n.must(line)
			n.trimConflist()
			n.ExpectTree("after "+point+" and another run", finished)
			copyTree("/opt/killed", "/opt/cni")
			n.must("uninstall --purge")
			n.trimConflist()
			n.ExpectTree("after "+point+" and a purge", untouched)
		}
		if len(seen) < 8 {
			n.Errorf("%d kills left only %d different states", len(points), len(seen))
		}
	})
}

func installedByAnotherRelease(n node) { n.Exec(words(n.nextRelease(), "install --wrap bridge")).OK() }

func TestInstallKilledAtAnyStep(t *testing.T) {
	killAtEveryStep(t, stockIsAFile, "install --wrap bridge")
}

func TestUpgradeKilledAtAnyStep(t *testing.T) {
	killAtEveryStep(t, stockIsALink, "install --wrap firewall", installedByAnotherRelease)
}

func TestUpgradeFromEditedConflistsKilledAtAnyStep(t *testing.T) {
	killAtEveryStep(t, stockIsALink, "install --wrap=", func(n node) {
		n.installedByEditing()
		n.edit(wrappedFirewall, `{"type": "firewall"}`)
	})
}

func TestPurgeKilledAtAnyStep(t *testing.T) {
	killAtEveryStep(t, stockIsALink, "uninstall --purge", installedByAnotherRelease)
}

func TestSeveralRunsAtOnceDoNotCollide(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		atOnce := func(lines ...string) {
			var started []*testbed.Process
			for _, line := range slices.Repeat(lines, 2) {
				started = append(started, n.Spawn(words(testbed.Shim, line)))
			}
			for _, process := range started {
				process.Wait().OK()
			}
		}
		atOnce("install --as-portmap", "install --wrap bridge", "install --wrap firewall")
		n.ForwardsThroughShim()
		n.isCopyOf(savedStock, testbed.StockPortmap)

		atOnce("install --as-portmap --wrap bridge", "uninstall --purge", "install")
		atOnce("uninstall --purge")
		n.ExpectTree("after the purge", before)
	})
}
