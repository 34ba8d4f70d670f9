package testbed

import (
	"crypto/sha256"
	"fmt"
	"os"
	"regexp"
	"strings"
)

// Pod is a container as a runtime would describe it to a plugin.
type Pod struct {
	Place
	Name string
	ID   string
	IPv4 string
	IPv6 string
}

// Pod starts a pod on br0. On each of the ports (80 if none is given) it
// answers TCP and UDP with "name:port".
func (n *Node) Pod(name string, ports ...int) *Pod {
	n.Helper()
	return n.plug(n.describe(name), ports)
}

// Successor starts a pod that is handed the addresses of one that was killed.
func (n *Node) Successor(name string, gone *Pod, ports ...int) *Pod {
	n.Helper()
	pod := n.describe(name)
	pod.IPv4, pod.IPv6 = gone.IPv4, gone.IPv6
	n.Sh("ip neighbour flush dev br0")
	return n.plug(pod, ports)
}

// BarePod is a pod with an empty network namespace, for a real interface
// plugin to fill. Its addresses are whatever that plugin hands out.
func (n *Node) BarePod(name string) *Pod {
	n.Helper()
	n.Sh("ip netns add " + name)
	return n.describe(name)
}

// Ghost is a pod that has a namespace path but no network, for load that needs
// no traffic.
func (n *Node) Ghost(name string) *Pod {
	n.Helper()
	pod := n.describe(name)
	n.Must(os.Symlink(n.Client.Netns, pod.Netns))
	return pod
}

func (n *Node) describe(name string) *Pod {
	n.pods++
	return &Pod{
		Place: Place{node: n, Netns: "/run/netns/" + name},
		Name:  name,
		ID:    fmt.Sprintf("%x", sha256.Sum256([]byte(name))),
		IPv4:  fmt.Sprintf("10.88.%d.%d", n.pods/200, n.pods%200+1),
		IPv6:  fmt.Sprintf("fd00:88::%x", n.pods+1),
	}
}

func (n *Node) plug(pod *Pod, ports []int) *Pod {
	n.Helper()
	n.Sh(strings.NewReplacer("NAME", pod.Name, "IPV4", pod.IPv4, "IPV6", pod.IPv6).Replace(`ip -batch - <<END
		netns add NAME
		link add v-NAME master br0 up type veth peer eth0 netns NAME
		link set v-NAME type bridge_slave hairpin on` + "\nEND\n" + `ip -netns NAME -batch - <<END
		link set lo up
		link set eth0 up
		address add IPV4/16 dev eth0
		address add IPV6/64 dev eth0 nodad
		route add default via ` + GatewayV4 + `
		route add ::/0 via ` + GatewayV6 + "\nEND"))
	if len(ports) == 0 {
		ports = []int{80}
	}
	for _, port := range ports {
		pod.Serve("", port, fmt.Sprintf("%s:%d", pod.Name, port))
	}
	return pod
}

// Kill takes the pod's namespace and link away with no DEL, as a crash does.
func (p *Pod) Kill() {
	p.node.Helper()
	p.node.Sh(fmt.Sprintf("ip link del v-%s || true; [ -L %s ] || umount -l %[2]s; rm %[2]s", p.Name, p.Netns))
}

// NamedIn reports whether text has the pod's ID or one of its addresses.
func (p *Pod) NamedIn(text string) bool {
	address := regexp.MustCompile(`(` + regexp.QuoteMeta(p.IPv4) + `|` + p.IPv6 + `)\b`)
	return strings.Contains(text, p.ID) || address.MatchString(text)
}
