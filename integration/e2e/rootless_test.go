//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	userHome     = "/home/user"
	userStateDir = userHome + "/.local/state/portmap-shim"
)

// The user has no subordinate IDs, so podman needs no setuid helper.
const addUser = `
sed -i '/:1000:/d' /etc/passwd /etc/group
echo 'user:x:1000:1000::` + userHome + `:/bin/sh' >>/etc/passwd
echo 'user:x:1000:' >>/etc/group
touch /etc/subuid /etc/subgid
install -d -o user -g user -m 700 ` + userHome + ` /run/user/1000
mkdir /dev/net; mknod -m 666 /dev/net/tun c 10 200
chmod 1777 /dev/shm
# A user may mount a container's /proc only if some /proc has nothing mounted over it.
mkdir -m 700 /root; mount --mkdir -t proc proc /root/proc`

const userPodmanConfig = `[network]
network_backend = "cni"
cni_plugin_dirs = ["` + binDir + `"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
`

// asUser runs a script as an ordinary user.
func (h host) asUser(script string) testbed.Reply {
	h.Helper()
	return h.Exec([]string{"setpriv", "--reuid=user", "--regid=user", "--clear-groups", "bash", "-ec", "cd; " + script},
		testbed.Env("HOME", userHome), testbed.Env("XDG_RUNTIME_DIR", "/run/user/1000"), testbed.Env("STORAGE_DRIVER", "vfs"))
}

// besideContainers runs a command in the namespaces in which rootless podman calls the plugins.
func (h host) besideContainers(command string) testbed.Reply {
	h.Helper()
	return h.asUser("podman unshare --rootless-netns " + command)
}

func TestRootlessPodmanHasItsPortsALogAndTheCommands(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		h.addPackages("podman", "slirp")
		h.Sh(addUser + "\ncp " + testbed.ProductDir + "/* /usr/bin")
		h.Sh("rm " + confDir + "/*podman*") // the package's own network needs plugins that this node lacks
		h.WriteFile("/etc/containers/containers.conf", userPodmanConfig, 0o644)
		h.WriteFile("/etc/containers/policy.json", anyImagePolicy, 0o644)
		h.WriteFile(conflistFile, withWholeChain(conflist(stock)), 0o644)
		h.asUser("mkdir -p .config/cni/net.d; cp " + conflistFile + " .config/cni/net.d; podman load --input " + h.packResponder()).OK()
		h.install()

		run := func(name string, hostPort int) string {
			id := h.asUser(fmt.Sprintf("podman run --detach --pull never --name %s --network %s --publish %d:80 %s %s",
				name, testbed.Network, hostPort, responderImage, strings.Join(responderArgs(name), " "))).OK().Stdout
			h.awaitAnswer(testbed.TCP(hostPort), name+":80")
			return strings.TrimSpace(id)
		}
		// The client is served by podman's own proxy. Only what is sent from inside meets the rules.
		askInside := func() string {
			return h.besideContainers(`bash -c 'head -c 6 </dev/tcp/127.0.0.1/8080'`).Stdout
		}
		web := run("web", 8080)
		run("other", 8081)
		testbed.Equal(h.Node, "the answer inside", askInside(), "web:80")
		h.Contains(h.read(userStateDir+"/portmap-shim.log"), web)
		h.Lacks(h.Rules()+h.Log(), web)
		h.Contains(h.besideContainers("portmap-shim list").OK().Stdout, "8080", "8081", "live")
		// podman gives the plugins a /var/lib/cni that the user can write, so the records stay there.
		h.Contains(h.besideContainers("ls -R "+testbed.DataDir).OK().Stdout, web)
		h.Contains(h.besideContainers("portmap-shim doctor").OK().Stdout, "podman with conflists in "+userHome, string(h.Store), "0 errors, 0 warnings")

		h.besideContainers("iptables --table nat --flush").OK()
		testbed.Equal(h.Node, "the answer without rules", askInside(), testbed.Nobody)
		h.Contains(h.besideContainers("portmap-shim list").Stdout, "missing")
		h.besideContainers("portmap-shim repair").OK()
		testbed.Equal(h.Node, "the answer after repair", askInside(), "web:80")

		h.asUser("podman rm --force web").OK()
		h.Lacks(h.besideContainers("iptables-save").OK().Stdout, web, "dport 8080", "10.89.0.2")
		list := h.besideContainers("portmap-shim list").OK().Stdout
		h.Contains(list, "8081")
		h.Lacks(list, "8080")
	})
}

// addInUserNamespace is a rootless runtime that, unlike podman, leaves /var/lib/cni as the machine has it.
const addInUserNamespace = `
mount -t tmpfs run /run
ip link set lo up
ip netns add pod
ip link add veth0 up type veth peer eth0 netns pod
ip address add 10.89.0.1/24 dev veth0
ip -netns pod link set eth0 up
ip -netns pod address add 10.89.0.2/24 dev eth0
CNI_COMMAND=ADD CNI_CONTAINERID=web CNI_NETNS=/run/netns/pod CNI_IFNAME=eth0 CNI_PATH=` + binDir + ` portmap-shim >/dev/null <<END
{"cniVersion": "1.0.0", "name": "pods", "type": "portmap-shim",
 "runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]},
 "prevResult": {"cniVersion": "1.0.0", "interfaces": [{"name": "eth0", "sandbox": "/run/netns/pod"}],
                "ips": [{"address": "10.89.0.2/24", "interface": 0}]}}
END
iptables --table nat --flush
portmap-shim repair`

func TestUserNamespaceKeepsItsRecordsInTheUsersStateFolder(t *testing.T) {
	inBothModes(t, shim, func(h host) {
		h.addPackages()
		h.Sh(addUser + "\nmkdir /var/lib/cni; cp " + testbed.ProductDir + "/* /usr/bin")
		h.WriteFile("/tmp/add", addInUserNamespace, 0o644)

		repair := h.asUser("XDG_STATE_HOME=$HOME/state unshare --map-root-user --net --mount bash -e /tmp/add").OK().Stdout
		h.Contains(repair, "restored the rules for 8080/tcp")
		h.Contains(h.Sh("ls -R "+userHome+"/state/portmap-shim"), "portmap-shim.log", "data/records", "pods,web,eth0.json")
	})
}
