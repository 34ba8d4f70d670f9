package testbed

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// The node's addresses.
const (
	NodeV4       = "192.0.2.1"
	NodeSecondV4 = "192.0.2.9"
	NodeV6       = "2001:db8::1"
	ClientV4     = "192.0.2.2"
	ClientV6     = "2001:db8::2"
	GatewayV4    = "10.88.0.1"
	GatewayV6    = "fd00:88::1"
)

// The plugin's default paths.
const (
	DataDir = "/var/lib/cni/portmap-shim"
	LogFile = "/var/log/portmap-shim/portmap-shim.log"
)

// Node is a machine with a pod bridge, br0, and a link to one client, lan0.
// It embeds the test, so a story can call n.Fatalf.
type Node struct {
	*testing.T
	// Store is where ADD writes, unless the story changes the node.
	Store Store
	// Client is a machine on the node's LAN.
	Client Place
	// Self is the node's own network namespace.
	Self Place

	pods int
}

const wiring = `
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
ip -batch - <<END
link set lo up
link add br0 address 02:00:00:00:88:01 up type bridge
address add ` + GatewayV4 + `/16 dev br0
address add ` + GatewayV6 + `/64 dev br0 nodad
netns add lan
link add lan0 up type veth peer eth0 netns lan
address add ` + NodeV4 + `/24 dev lan0
address add ` + NodeSecondV4 + `/24 dev lan0
address add ` + NodeV6 + `/64 dev lan0 nodad
END
ip -netns lan -batch - <<END
link set eth0 up
address add ` + ClientV4 + `/24 dev eth0
address add ` + ClientV6 + `/64 dev eth0 nodad
END`

func newNode(t *testing.T, store Store) *Node {
	n := &Node{T: t, Store: store}
	n.Self, n.Client = Place{node: n}, Place{node: n, Netns: "/run/netns/lan"}
	n.privateFolders()
	n.hideRuntimes()
	n.Sh(`mkdir ` + ToolDir + `; cd /usr/sbin
		cp xtables-legacy-multi xtables-nft-multi nft conntrack ` + ToolDir + `
		cp "$(command -v ip)" bridge ` + ToolDir + `
		for mode in legacy nft; do for name in ip{,6}tables-$mode{,-save,-restore}; do
			ln -s xtables-$mode-multi ` + ToolDir + `/$name
		done; done`)
	n.Must(unix.Mount("tmpfs", "/usr/sbin", "tmpfs", 0, "mode=755"))
	n.Sh(wiring)
	if store == Legacy {
		n.Install(LegacyDefault)
	} else {
		n.Install(NFTDefault)
	}
	return n
}

// privateFolders covers every folder that the product writes to by default.
// The checkout may lie under one of them, so it is opened first.
func (n *Node) privateFolders() {
	checkout, err := os.Open(Checkout())
	n.Must(err)
	defer checkout.Close()
	for _, dir := range []string{"/run", "/var/lib", "/var/log", "/opt"} {
		n.Must(unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755"))
	}
	if _, err := os.Stat("/etc/cni"); err == nil {
		n.Must(unix.Mount("tmpfs", "/etc/cni", "tmpfs", 0, "mode=755"))
	}
	for dir, source := range map[string]string{CheckoutDir: ".", ProductDir: "bin", PeerDir: ".tools/cni"} {
		n.Must(os.MkdirAll(dir, 0o755))
		n.Must(unix.Mount(fmt.Sprintf("/proc/self/fd/%d/%s", checkout.Fd(), source), dir, "", unix.MS_BIND|unix.MS_REC, ""))
	}
}

// Must ends the story if a step of its set-up failed.
func (n *Node) Must(err error) {
	n.Helper()
	if err != nil {
		n.Fatal(err)
	}
}

// Sh runs a bash script that must succeed, and returns what it printed. Its
// PATH has working iptables-legacy, iptables-nft, nft, ip and conntrack.
func (n *Node) Sh(script string) string {
	n.Helper()
	return n.TrySh(script).OK().Stdout
}

// TrySh is Sh for a script that may fail.
func (n *Node) TrySh(script string) Reply {
	n.Helper()
	return n.Exec([]string{"bash", "-ec", script}, Env("PATH", ToolDir+":"+systemPath))
}

// WriteFile makes a file and the folders above it.
func (n *Node) WriteFile(path, text string, mode os.FileMode) {
	n.Helper()
	// By a child: a descriptor open for writing here could leak into a
	// concurrent fork, and make the file busy for exec.
	script := fmt.Sprintf(`mkdir -p "${0%%/*}"; rm -f "$0"; cat >"$0"; chmod %o "$0"`, mode)
	n.Exec([]string{"bash", "-ec", script, path}, Stdin(text)).OK()
}

// Rules lists both families of the stores, as the system's tools print them;
// no store means all of them.
func (n *Node) Rules(stores ...Store) string {
	n.Helper()
	if len(stores) == 0 {
		stores = Stores
	}
	var script []string
	for _, store := range stores {
		script = append(script, map[Store]string{
			Legacy:      "iptables-legacy-save; ip6tables-legacy-save",
			IptablesNFT: "iptables-nft-save; ip6tables-nft-save",
			Nftables:    "for f in ip ip6; do nft list table $f cni_hostport || true; done",
		}[store])
	}
	return volatile.ReplaceAllString(n.Sh(strings.Join(script, "\n")), "")
}

// volatile matches the timestamps and counters in iptables-save's output.
var volatile = regexp.MustCompile(`(?m)^#.*\n| \[\d+:\d+\]$`)

// Holds reports whether any rule in the stores names the pod or its addresses.
func (n *Node) Holds(pod *Pod, stores ...Store) bool {
	n.Helper()
	return pod.NamedIn(n.Rules(stores...))
}

// Log returns the plugin's default log file; empty if there is none.
func (n *Node) Log() string {
	text, _ := os.ReadFile(LogFile)
	return string(text)
}

// Decode reads JSON that the product printed.
func Decode[T any](n *Node, text string) T {
	n.Helper()
	var value T
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		n.Fatalf("%v in: %s", err, text)
	}
	return value
}

// Equal fails the story, and lets it go on, unless got is want.
func Equal[T comparable](n *Node, what string, got, want T) {
	n.Helper()
	if got != want {
		n.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

// Contains fails the story, and lets it go on, unless text has all the parts.
func (n *Node) Contains(text string, parts ...string) {
	n.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			n.Errorf("no %q in:\n%s", part, text)
		}
	}
}

// Lacks fails the story, and lets it go on, if text has any of the parts.
func (n *Node) Lacks(text string, parts ...string) {
	n.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			n.Errorf("unwanted %q in:\n%s", part, text)
		}
	}
}
