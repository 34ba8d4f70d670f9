package forwarding

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

const cnitoolPorts = `{"portMappings": [
	{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"},
	{"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]}`

// runtimeWith returns cnitool, set up with a conflist, and a pod that it has added.
func runtimeWith(n *Node, conflist string, options ...Option) (cnitool func(verb string) Reply, web *Pod) {
	n.Helper()
	n.WriteFile("/run/net.d/10-pods.conflist", conflist, 0o644)
	web = n.BarePod("web")
	cnitool = func(verb string) Reply {
		return n.Exec([]string{Cnitool, verb, "pods", web.Netns},
			and(options, Env("NETCONFPATH", "/run/net.d"), Env("CNI_PATH", ProductDir+":"+PeerDir), Env("CAP_ARGS", cnitoolPorts))...)
	}
	n.Contains(cnitool("add").OK().Stdout, "10.22.0.2/16")
	web.ID, web.IPv4, web.IPv6 = "cnitool-", "10.22.0.2", "fd00:22::2"
	n.Sh("ip -netns web link set lo up")
	web.Serve("", 80, "web:80")
	return cnitool, web
}

func example(n *Node, name string) string {
	n.Helper()
	return readFile(n, CheckoutDir+"/conf/"+name+".conflist")
}

func TestCnitoolAddsChecksAndRemovesAPod(t *testing.T) {
	Each(t, func(n *Node) {
		conflist := example(n, "bridge")
		if n.Store == Nftables {
			conflist = strings.Replace(conflist, `"capabilities"`, `"backend": "nftables", "capabilities"`, 1)
		}
		cnitool, web := runtimeWith(n, conflist)

		Equal(n, "rules in the node's store", n.Holds(web, n.Store), true)
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(UDP(8080), "web:80")
		n.Self.Expect(TCP(8080).At(localhost), "web:80")
		web.Expect(TCP(8080), "web:80")
		cnitool("check").OK()

		cnitool("del").OK()
		n.Client.Expect(TCP(8080), Nobody)
		expectGone(n, web)
		cnitool("del").OK()
	})
}

func TestDualStackExampleNeedsNoProgram(t *testing.T) {
	Run(t, func(n *Node) {
		n.Install(Empty)
		cnitool, web := runtimeWith(n, example(n, "dual-stack-nftables"))

		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
		cnitool("status").OK()
		cnitool("del").OK()
		expectGone(n, web)
	})
}

func TestHostRootExampleUsesTheHostsIptables(t *testing.T) {
	Each(t, func(n *Node) {
		n.Sh("mkdir /run/host; mount --rbind / /run/host")
		cnitool, web := runtimeWith(n, example(n, "host-root"), n.InContainer(Broken), Via("unshare", "--pid", "--fork", "--mount-proc"))

		Equal(n, "rules in the host's store", n.Holds(web, n.Store), true)
		n.Client.Expect(TCP(8080), "web:80")
		cnitool("del").OK()
		expectGone(n, web)
	}, iptablesStores...)
}

// Flannel's plugin is not among the tools, so a pod on br0 stands in for its work.
func TestFlannelExampleForwards(t *testing.T) {
	Run(t, func(n *Node) {
		list, err := libcni.NetworkConfFromBytes([]byte(example(n, "flannel")))
		n.Must(err)
		ours := Config(strings.TrimSuffix(strings.TrimPrefix(string(list.Plugins[1].Bytes), "{"), "}"))
		web := n.Pod("web")

		n.Add(web, ours, Config(`"name": "`+list.Name+`", "cniVersion": "`+list.CNIVersion+`"`), Map(8080, 80))
		n.Client.Expect(TCP(8080), "web:80")
	})
}

func TestExamplesLoadAndAskForPortMappings(t *testing.T) {
	for _, name := range []string{"bridge", "dual-stack-nftables", "flannel", "host-root"} {
		list, err := libcni.NetworkConfFromFile(filepath.Join(Checkout(), "conf", name+".conflist"))
		if err != nil {
			t.Fatal(err)
		}
		if last := list.Plugins[len(list.Plugins)-1].Network; last.Type != "portmap-shim" || !last.Capabilities["portMappings"] {
			t.Errorf("%s ends in %+v", name, last)
		}
	}
}
