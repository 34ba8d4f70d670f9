package testbed

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Where a Deployment has its files.
const (
	DeployedRoot     = "/opt/cni"
	DeployedBinDir   = DeployedRoot + "/bin"
	DeployedConfDir  = DeployedRoot + "/net.d"
	DeployedConflist = DeployedConfDir + "/10-pods.conflist"
)

// StockConflist is a Deployment's network before anything is installed.
const StockConflist = `{
  "cniVersion": "1.0.0",
  "name": "pods",
  "plugins": [
    {
      "type": "bridge",
      "bridge": "cni9",
      "isDefaultGateway": true,
      "capabilities": {"ips": true},
      "ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}
    },
    {"type": "firewall"},
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
`

// Deployment is a node with the reference plugins and a conflist, whose runtime is cnitool.
type Deployment struct{ *Node }

// DeployStock gives the node what it has before an install.
func (n *Node) DeployStock() Deployment {
	n.Helper()
	n.Sh(`mkdir -p ` + DeployedBinDir + `; cd ` + DeployedBinDir + `
		ln -s ` + PeerDir + `/{bridge,firewall,host-local,ptp} .
		cp ` + StockPortmap + ` .`)
	n.WriteFile(DeployedConflist, StockConflist, 0o644)
	return Deployment{n}
}

// Launch has the runtime start a pod that answers with its name on the host port, if that is not 0.
func (d Deployment) Launch(name string, hostPort int) *Pod {
	d.Helper()
	pod := d.BarePod(name)
	d.runtime("add", pod, hostPort)
	pod.Serve("", 80, name)
	return pod
}

// Retire has the runtime delete a pod, with the conflist as it is now.
func (d Deployment) Retire(pod *Pod, hostPort int) {
	d.Helper()
	d.runtime("del", pod, hostPort)
	pod.Kill()
}

func (d Deployment) runtime(verb string, pod *Pod, hostPort int) {
	d.Helper()
	arguments := map[string][]Port{}
	if hostPort != 0 {
		arguments["portMappings"] = []Port{Map(hostPort, 80)}
	}
	text, _ := json.Marshal(arguments)
	d.Exec([]string{Cnitool, verb, Network, pod.Netns},
		Env("CNI_PATH", DeployedBinDir), Env("NETCONFPATH", DeployedConfDir), Env("CAP_ARGS", string(text))).OK()
}

// ForwardsThroughShim checks the main job: a pod is added by portmap-shim, gets a packet, and is removed.
func (d Deployment) ForwardsThroughShim() {
	d.Helper()
	pod := d.Launch("probe", 18080)
	d.Client.Expect(TCP(18080), "probe")
	d.Contains(d.Rules(), "18080", "portmap-shim net=")
	d.Retire(pod, 18080)
	d.Lacks(d.Rules(), "18080")
}

// Text returns what a file holds.
func (d Deployment) Text(path string) string {
	d.Helper()
	text, err := os.ReadFile(path)
	d.Must(err)
	return string(text)
}

// Tree lists every file of the deployment with its mode, and its digest or the target of its link.
func (d Deployment) Tree() string {
	d.Helper()
	var listing strings.Builder
	d.Must(filepath.WalkDir(DeployedRoot, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		content, _ := os.Readlink(path)
		if entry.Type().IsRegular() {
			content = fmt.Sprintf("%.6x", sha256.Sum256([]byte(d.Text(path))))
		}
		fmt.Fprintln(&listing, path, info.Mode(), content)
		return err
	}))
	return listing.String()
}

// ExpectTree fails the story, and lets it go on, unless Tree gives the listing.
func (d Deployment) ExpectTree(when, want string) {
	d.Helper()
	if got := d.Tree(); got != want {
		d.Errorf("%s the files are:\n%swant:\n%s", when, got, want)
	}
}
