//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const agentUnit = "portmap-shim-agent.service"

// Of what a boot starts, only the journal and the message bus stay. systemd mounts
// nothing over a folder that is a mount already, which keeps the machine's /dev out.
const prepareBoot = `
rm -rf /usr/lib/systemd/system/*.wants /usr/lib/systemd/system-generators
mkdir -p /etc/systemd/system/multi-user.target.wants /var/lib/dpkg /root /dev/pts
ln -s /usr/lib/systemd/system/{systemd-journald.service,dbus.socket} /etc/systemd/system/multi-user.target.wants
ln -s /dev/null /etc/systemd/system/systemd-journald-audit.socket
printf '[Journal]\nAudit=no\nReadKMsg=no\n' >/etc/systemd/journald.conf
systemd-id128 new >/etc/machine-id
systemd-sysusers
mount -t devpts -o newinstance devpts /dev/pts; ln -s pts/ptmx /dev/ptmx
touch /dev/console /var/lib/dpkg/status
for dir in /run /dev; do mount --rbind $dir $dir; done`

// boot gives systemd a cgroup and namespaces of its own, and no right to the machine's
// sysctls, modules, clock or audit log. It sees what the node mounts later.
const boot = `
mkdir /var/cgroup; mount -t cgroup2 cgroup /var/cgroup
echo $$ >"$(mktemp -d /var/cgroup/systemd-XXXXXX)/cgroup.procs"
umount /var/cgroup
exec unshare --cgroup --uts --ipc --mount --propagation slave --pid --fork --mount-proc bash -ec '
	mount --bind /proc/sys /proc/sys
	mount --bind /proc/sys/net /proc/sys/net
	mount -o remount,bind,ro /proc/sys
	mount -t cgroup2 cgroup ` + cgroupRoot + `
	mount --make-rshared /
	exec setpriv --bounding-set -sys_module,-sys_time,-sys_rawio,-sys_boot,-syslog,-audit_control,-audit_read,-mac_admin \
		/usr/lib/systemd/systemd --unit=multi-user.target'`

// systemd is a node whose services run under a real systemd. Its runtime, cnitool,
// keeps its conflists in a folder that no other runtime uses.
type systemd struct {
	host
	runtime testbed.Deployment
	pid     string
}

func bootSystemd(n *testbed.Node) systemd {
	n.Helper()
	leaveMachine(n)
	h := host{n}
	h.addPackages("firewalls")
	h.Sh(prepareBoot)
	// What the packages' scripts would do. ufw's sysctls would turn forwarding off.
	h.Sh(`cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
		sed -i 's/^IPT_SYSCTL=.*/IPT_SYSCTL=/' /etc/default/ufw
		cd /usr/share/polkit-1/actions; ln -sf org.fedoraproject.FirewallD1.server.policy.choice org.fedoraproject.FirewallD1.policy`)
	s := systemd{host: h, runtime: n.DeployStock()}
	h.WriteFile(testbed.DeployedConflist, masquerading(testbed.StockConflist), 0o644)

	parent := h.startDaemon("systemd", []string{"container=e2e", "PATH=/usr/sbin:/usr/bin"}, "bash", "-ec", boot)
	h.await("systemd to start", func() bool {
		s.pid = strings.TrimSpace(h.TrySh(fmt.Sprint("pgrep --exact systemd --parent ", parent.pid)).Stdout)
		return s.pid != "" && s.try("systemctl is-active multi-user.target").Exit == 0
	})
	h.Cleanup(func() {
		if h.Failed() {
			h.Logf("the journal:\n%s", s.try("cat /dev/console; journalctl --lines 40 --output cat").Stdout)
		}
	})
	testbed.Equal(n, "PID 1", s.do("cat /proc/1/comm"), "systemd")
	return s
}

// try runs a script where an operator's shell would be.
func (s systemd) try(script string) testbed.Reply {
	s.Helper()
	return s.Exec([]string{"nsenter", "--all", "--target", s.pid, "bash", "-ec", script})
}

func (s systemd) do(script string) string {
	s.Helper()
	return strings.TrimSpace(s.try(script).OK().Stdout)
}

func (s systemd) agentProperty(name string) string {
	s.Helper()
	return s.do("systemctl show --value --property " + name + " " + agentUnit)
}

func TestSystemdRunsThePackagedAgentBesideFirewalldAndUfw(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		s := bootSystemd(n)
		n.Client.Serve("", clientPort, "client")
		stockConflist := s.read(testbed.DeployedConflist)
		pods := map[int]*testbed.Pod{8080: s.runtime.Launch("elder", 8080)}

		n.T.Log("the package")
		s.do("dpkg --install " + s.released(".deb"))
		testbed.Equal(n, "the agent after the package's installation", s.agentProperty("ActiveState"), "inactive")
		s.do("portmap-shim install --bin-dir " + testbed.DeployedBinDir + " --conf-dir " + testbed.DeployedConfDir)
		s.do("systemctl enable --now " + agentUnit)
		s.awaitSample(n.Self, "127.0.0.1", "installed 1")
		s.expectHardenedAgent()
		pods[8081] = s.runtime.Launch("web", 8081)

		n.Sh("rm " + installedShim + "; cp --remove-destination " + testbed.PeerDir + "/bridge " + binDir)
		s.await("the agent to install again", func() bool {
			return s.try("cmp /usr/bin/portmap-shim "+installedShim+"; cmp /usr/bin/iptables-shim "+binDir+"/bridge").Exit == 0
		})

		n.T.Log("ufw")
		// With this setting ufw empties the built-in chains, in the nat table too.
		s.do(`sed -i 's/^MANAGE_BUILTINS=.*/MANAGE_BUILTINS=yes/' /etc/default/ufw
			ufw route allow proto tcp to any port 80`)
		for _, command := range []string{"ufw --force enable; systemctl start ufw", "ufw reload", "systemctl restart ufw"} {
			s.reloadUnderTraffic(command, pods)
			for _, pod := range pods {
				s.awaitWayOut(pod.Place, clientPort)
			}
		}
		s.reloadUnderTraffic("systemctl stop ufw; ufw disable", pods)

		n.T.Log("firewalld")
		s.do("systemctl start firewalld; firewall-cmd --state")
		// The firewall plugin now opens the way out through firewalld, and not through iptables.
		pods[8082] = s.runtime.Launch("later", 8082)
		for _, command := range []string{"firewall-cmd --reload", "firewall-cmd --complete-reload", "systemctl restart firewalld; firewall-cmd --state"} {
			s.reloadUnderTraffic(command, pods)
			s.awaitWayOut(pods[8082].Place, clientPort)
		}
		testbed.Equal(n, "the agent's restarts", s.agentProperty("NRestarts"), "0")
		n.Lacks(s.do("journalctl --unit "+agentUnit), "level=error", "not permitted", "read-only")

		n.T.Log("the package again, and its removal")
		earlier := s.agentProperty("MainPID")
		s.do("dpkg --install " + s.released(".deb"))
		s.awaitSample(n.Self, "127.0.0.1", "installed 1")
		testbed.Equal(n, "the upgrade restarted the agent", s.agentProperty("MainPID") != earlier, true)
		s.do("dpkg --remove portmap-shim")
		testbed.Equal(n, "the agent after the package's removal", s.agentProperty("ActiveState"), "inactive")
		testbed.Equal(n, "the conflist", s.read(testbed.DeployedConflist), stockConflist)
		for port, pod := range pods {
			n.Client.Expect(testbed.TCP(port), pod.Name)
		}
	}, testbed.IptablesNFT, testbed.Legacy)
}

func (s systemd) expectHardenedAgent() {
	s.Helper()
	pid := s.agentProperty("MainPID")
	s.Contains(s.do("cat /proc/"+pid+"/status"), fmt.Sprintf("CapBnd:\t%016x", agentCapabilities), "NoNewPrivs:\t1", fmt.Sprint("Seccomp:\t", unix.SECCOMP_MODE_FILTER))
	s.Contains(s.try("touch /proc/"+pid+"/root/usr/bin/file").Stderr, "Read-only file system")
}

// reloadUnderTraffic runs a command while the client keeps connecting, and waits for
// each pod's port. The firewall itself turns connections away while it reloads, so
// silence is allowed until then; another pod's answer never is.
func (s systemd) reloadUnderTraffic(command string, pods map[int]*testbed.Pod) {
	s.Helper()
	s.T.Log(command)
	// This stands for the pods' rules, which the agent may restore before they are missed.
	const witness = "PREROUTING --table nat --protocol tcp --dport 9 --jump RETURN"
	s.Sh("iptables --wait --append " + witness)

	reloaded := make(chan testbed.Reply, 1)
	go func() { reloaded <- s.try(command) }()
	for ; len(reloaded) == 0; time.Sleep(10 * time.Millisecond) {
		for port, pod := range pods {
			if got, _ := s.Client.Ask(testbed.TCP(port), pause); got != pod.Name && got != testbed.Nobody {
				s.Errorf("during %q, %s answered at the port of %s", command, got, pod.Name)
			}
		}
	}
	(<-reloaded).OK()
	testbed.Equal(s.Node, command+" emptied the nat table", s.TrySh("iptables --wait --check "+witness).Exit != 0, true)
	for port, pod := range pods {
		s.awaitAnswer(testbed.TCP(port), pod.Name)
	}
}
