package wrapper

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// dropIn makes the links, and returns the PATH that has them first.
func dropIn(n *testbed.Node) testbed.Option {
	n.Sh("mkdir /opt/links; for name in ip{,6}tables{,-save,-restore}; do ln -s " + testbed.Wrapper + " /opt/links/$name; done")
	return testbed.Env("PATH", "/opt/links:/usr/sbin:/usr/bin:/bin")
}

func sh(script string) []string { return []string{"/bin/sh", "-ec", script} }

func TestASetUpScriptOutlastsAHeldLock(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		setUp := sh(`printf '*nat\n:MINE - [0:0]\nCOMMIT\n' | iptables-restore --noflush
			iptables -t nat -C MINE -s 10.1.0.0/16 -j MASQUERADE || iptables -t nat -A MINE -s 10.1.0.0/16 -j MASQUERADE
			ip6tables -w -A INPUT -m comment --comment -w`)
		n.KubeletUses(testbed.Legacy)
		release := n.HoldLock()
		running := n.Spawn(setUp, dropIn(n), n.InContainer(testbed.NFTOnly))
		n.Sh("until grep -q -- '-> FLOCK' /proc/locks; do sleep 0.02; done")
		release()
		running.Wait().OK()
		n.Contains(n.Rules(testbed.Legacy), "-A MINE -s 10.1.0.0/16 -j MASQUERADE", `--comment -w`)
		n.Lacks(n.Rules(testbed.IptablesNFT), "MINE")
	})
}

func TestStreamsAndStatusAreIptablesOwn(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		links := dropIn(n)
		n.KubeletUses(n.Store)
		for _, line := range []string{
			"iptables --version", "iptables -t nat -S", "iptables -t nat -C OUTPUT -j RETURN", "iptables --no-such-flag", "iptables -S NOWHERE",
			"iptables -t nat -C OUTPUT -j NOWHERE", "ip6tables -w 2 -nL INPUT", "iptables-save -t nat | grep -v '^#'", "echo nonsense | iptables-restore",
			"iptables-restore --version", "iptables --help | wc -l",
		} {
			want, got := n.Exec(sh(line)), n.Exec(sh(line), links)
			testbed.Equal(n, "exit status of "+line, got.Exit, want.Exit)
			testbed.Equal(n, "stdout of "+line, got.Stdout, want.Stdout)
			testbed.Equal(n, "stderr of "+line, got.Stderr, want.Stderr)
		}
	})
}

func TestFileOperandsAreTheCallers(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		links, container := dropIn(n), n.InContainer(testbed.Empty, "mount -t tmpfs tmpfs /var/log", "cd /var/log")
		saved := n.Exec(sh(`printf '*filter\n:MINE - [0:0]\nCOMMIT\n' >rules; iptables-restore -w 5 -n rules
			iptables-save -t filter -f saved; cat saved`), links, container).OK()
		n.Contains(saved.Stdout, ":MINE")
		n.Contains(n.Exec(sh("iptables-restore absent"), links).Stderr, "absent: no such file")
	})
}

func TestTheCallersOwnBoundOnTheWaitHolds(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		links := dropIn(n)
		defer n.HoldLock()()
		for _, line := range []string{"iptables -w 1 -S", "IPTABLES_SHIM_TIMEOUT=2s iptables -S"} {
			reply := n.Exec(sh(line), links)
			testbed.Equal(n, "exit status of "+line, reply.Exit, 4)
			n.Contains(reply.Stderr, "lock-timeout", "PID 1")
		}
	})
}

// The kernel's EAGAIN cannot be had at will, so a script gives it before the real binary runs.
func TestOnlyWhatCommittedNothingIsRetried(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		links := dropIn(n)
		n.WriteFile("/usr/sbin/iptables-restore", `#!/bin/sh
			case "$*" in *--version*) ;; *)
				echo >>/run/tries
				[ $(wc -l </run/tries) -gt 2 ] || { cat >/dev/null; echo 'iptables-restore: Resource temporarily unavailable' >&2; exit 4; }
			esac
			exec iptables-legacy-restore "$@"`, 0o755)
		const one = "*nat\n:MINE - [0:0]\nCOMMIT\n"
		testbed.Equal(n, "exit status with two tables", n.Exec(sh("iptables-restore -n"), links, testbed.Stdin(one+"*filter\nCOMMIT\n")).Exit, 4)
		testbed.Equal(n, "tries", n.Sh("wc -l </run/tries"), "1\n")
		n.Exec(sh("iptables-restore -n"), links, testbed.Stdin(one)).OK()
		n.Contains(n.Rules(), ":MINE")
	})
}

func TestTheCommandNeverResolvesToItself(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		links := dropIn(n)
		n.KubeletUses(testbed.Legacy)
		n.Sh("cd /usr/sbin; rm iptables iptables-restore; cp " + testbed.Wrapper + " iptables; ln -s iptables iptables-restore")
		n.Contains(n.Exec(sh("iptables --version"), links).OK().Stdout, "(legacy)")
		n.Add(n.Pod("a"), web, links)
		testbed.Equal(n, "legacy has the port", strings.Contains(n.Rules(testbed.Legacy), "8080"), true)

		n.Sh("rm /usr/sbin/*legacy*")
		reply := n.Exec(sh("iptables -S"), links)
		testbed.Equal(n, "exit status", reply.Exit, 127)
		n.Contains(reply.Stderr, "iptables-shim: ", "no usable iptables in legacy mode")
	})
}

func TestTheCommandTakesItsKeysFromVariables(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Contains(n.Exec([]string{testbed.Wrapper, "iptables", "--version"}, testbed.Env("IPTABLES_SHIM_MODE", "Legacy")).OK().Stdout, "(legacy)")
		reply := n.Exec([]string{testbed.Wrapper, "iptables", "-S"}, testbed.Env("IPTABLES_SHIM_MODE", "pf"))
		testbed.Equal(n, "exit status", reply.Exit, 2)
		n.Contains(reply.Stderr, `"pf"`, "IPTABLES_SHIM_MODE")
		n.Contains(n.Exec([]string{testbed.Wrapper}).Stderr, `"delegate"`)
	})
}
