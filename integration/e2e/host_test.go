//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	runtimesDir  = testbed.CheckoutDir + "/.tools/runtimes"
	binDir       = "/opt/cni/bin"
	confDir      = "/etc/cni/net.d"
	conflistFile = confDir + "/10-pods.conflist"

	// firstOnPath is on the PATH of runtimes alone, and absent until a story makes it.
	firstOnPath = "/opt/runtime"

	// patience is how long a runtime gets for one step, on a loaded machine too.
	patience = 3 * time.Minute
	pause    = 200 * time.Millisecond
)

// plugin is a type in the conflist.
type plugin string

const (
	stock plugin = "portmap"
	shim  plugin = "portmap-shim"
)

// host is a node that runtimes can run on, with one network.
type host struct{ *testbed.Node }

// inBothModes runs a story on a node of each iptables mode, whose conflist names the plugin.
func inBothModes(t *testing.T, first plugin, story func(host)) {
	t.Helper()
	testbed.Each(t, func(n *testbed.Node) { story(newHost(n, first)) }, testbed.IptablesNFT, testbed.Legacy)
}

func newHost(n *testbed.Node, first plugin) host {
	n.Helper()
	leaveMachine(n)
	n.Sh(fmt.Sprintf("mkdir -p %s; cp %s/{bridge,firewall,host-local,loopback,portmap} %[1]s", binDir, testbed.PeerDir))
	if first == shim {
		n.Sh("cp " + testbed.Shim + " " + binDir)
	}
	n.WriteFile(conflistFile, conflist(first), 0o644)
	return host{n}
}

func conflist(mapper plugin) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [
	{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
	 "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.89.0.0/24"}]]}},
	{"type": %q, "capabilities": {"portMappings": true}}]}
`, testbed.Network, mapper)
}

// masquerading makes a conflist's bridge masquerade what its pods send.
func masquerading(conflist string) string {
	return strings.Replace(conflist, `"isDefaultGateway": true,`, `"isDefaultGateway": true, "ipMasq": true,`, 1)
}

// withWholeChain makes the network masquerade, and adds firewall where nerdctl and podman have it.
func withWholeChain(conflist string) string {
	return strings.Replace(masquerading(conflist), "true}}]}", `true}}, {"type": "firewall"}]}`, 1)
}

// breakRuntimesIptables puts commands that fail first on the PATH of runtimes.
func (h host) breakRuntimesIptables() {
	h.Sh("mkdir " + firstOnPath + "; cd " + firstOnPath + "; ln -s /bin/false iptables; ln -s /bin/false ip6tables; ln -s /bin/false nft")
}

func (h host) install() {
	h.Helper()
	h.Command("install").OK()
}

func (h host) uninstall() {
	h.Helper()
	h.Command("uninstall").OK()
}

// podAddress matches what host-local hands out.
var podAddress = regexp.MustCompile(`10\.89\.0\.[1-9]\d*`)

// leases returns the addresses that host-local has handed out and not got back.
func (h host) leases() string {
	files, _ := filepath.Glob("/var/lib/cni/networks/" + testbed.Network + "/*")
	return strings.Join(podAddress.FindAllString(strings.Join(files, " "), -1), " ")
}

// expectNoPodLeft fails the story if an address, a rule or a record still is some pod's.
func (h host) expectNoPodLeft() {
	h.Helper()
	testbed.Equal(h.Node, "addresses held", h.leases(), "")
	h.Lacks(h.Rules(), "10.89.0.", "CNI-DN-")
}

// shimServed reports whether portmap-shim logged the verb for a container.
func (h host) shimServed(verb testbed.Verb, container string) bool {
	type entry struct {
		Verb      testbed.Verb
		Container string
		Delegate  string
	}
	for line := range strings.Lines(h.Log()) {
		if testbed.Decode[entry](h.Node, line) == (entry{Verb: verb, Container: container}) {
			return true
		}
	}
	return false
}

func (h host) read(path string) string {
	h.Helper()
	text, err := os.ReadFile(path)
	h.Must(err)
	return string(text)
}

// await ends the story unless the condition comes to hold.
func (h host) await(what string, holds func() bool) {
	h.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(pause) {
		if time.Now().After(deadline) {
			h.Fatalf("waited %s for %s", patience, what)
		}
	}
}

// awaitAnswer waits for a container to come up behind a host port.
func (h host) awaitAnswer(target testbed.Target, want string) {
	h.Helper()
	h.await(fmt.Sprintf("%s at port %d", want, target.Port), func() bool {
		got, _ := h.Client.Ask(target, time.Second)
		return got == want
	})
}

// awaitWayOut waits until a pod reaches the client's port. The client has no route to
// pods, so it can answer only what the node has masqueraded.
func (h host) awaitWayOut(pod testbed.Place, port int) {
	h.Helper()
	h.await("a masqueraded connection from "+pod.Netns, func() bool {
		_, source := pod.Ask(testbed.TCP(port).At(testbed.ClientV4), time.Second)
		return source == testbed.NodeV4
	})
}

// fetched returns the folder that scripts/e2e.sh has filled under that name.
func (h host) fetched(name string) string {
	h.Helper()
	dir := filepath.Join(runtimesDir, name)
	if _, err := os.Stat(dir + ".stamp"); err != nil {
		h.Fatalf("%s was not fetched; run this test through `make e2e`", name)
	}
	return dir
}

// released returns the file of `make dist` whose name has that end.
func (h host) released(end string) string {
	h.Helper()
	files, _ := filepath.Glob(runtimesDir + "/dist/portmap-shim_*" + end)
	if len(files) != 1 {
		h.Fatalf("want one release file that ends in %s, got %q; run this test through `make e2e`", end, files)
	}
	return files[0]
}

// unpacked returns the environment in which a runtime's programs run: PATH and LD_LIBRARY_PATH.
func (h host) unpacked(name string) []string {
	h.Helper()
	dir := h.fetched(name)
	libraries, _ := filepath.Glob(dir + "/usr/lib/*-linux-gnu")
	older, _ := filepath.Glob(dir + "/lib/*-linux-gnu")
	return []string{
		fmt.Sprintf("PATH=%s:%s/bin:%[2]s/usr/bin:%[2]s/usr/sbin:/usr/sbin:/usr/bin", firstOnPath, dir),
		"LD_LIBRARY_PATH=" + strings.Join(append(libraries, older...), ":"),
	}
}

// within runs a program of a runtime by its name.
func within(env []string) testbed.Option { return testbed.Via(append([]string{"env"}, env...)...) }

// daemon is a program that runs until the story ends.
type daemon struct {
	pid     int
	logFile string
}

func (h host) startDaemon(name string, env []string, words ...string) daemon {
	h.Helper()
	log, err := os.Create("/var/log/" + name + ".log")
	h.Must(err)
	defer log.Close()
	cmd := exec.Command("/usr/bin/env", words...)
	cmd.Env, cmd.Stdout, cmd.Stderr = env, log, log
	h.Must(cmd.Start())
	h.Cleanup(func() {
		if h.Failed() {
			h.Logf("the end of %s's log:\n%s", name, h.Sh("tail -n 10 "+log.Name()+" | cut -c -600"))
		}
	})
	return daemon{cmd.Process.Pid, log.Name()}
}

// responderImage is the image of every test pod, and of its sandbox.
const responderImage = "localhost/responder:1"

// packResponder returns the path of an archive that holds responderImage.
func (h host) packResponder() string {
	h.Helper()
	return h.packImage(responderImage, runtimesDir, "responder")
}

// packImage returns the path of an archive with an image of a folder's programs. The first is its entry point.
func (h host) packImage(image, dir string, programs ...string) string {
	h.Helper()
	return h.Sh(fmt.Sprintf(`cd "$(mktemp -d)"; chmod 755 .
		tar -C %s --owner=0 --group=0 -cf layer.tar %s
		layer=$(sha256sum layer.tar)
		printf '{"os": "linux", "architecture": "%s", "config": {"Entrypoint": ["/%s"]},
			"rootfs": {"type": "layers", "diff_ids": ["sha256:%%s"]}}' "${layer%%%% *}" >config.json
		echo '[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]' >manifest.json
		tar -cf image.tar manifest.json config.json layer.tar
		printf %%s "$PWD/image.tar"`, dir, strings.Join(programs, " "), runtime.GOARCH, programs[0], image))
}
