package operating

import (
	"fmt"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestDoctorFindsNothingOnAHealthyNode(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		plugin := shim
		if n.Store == testbed.Nftables {
			plugin = shimWith(`"backend": "nftables"`)
		}
		writeConflist(n, `{"type": "bridge", "ipMasq": true, "ipam": {"type": "host-local"}}`, plugin)
		n.Add(n.Pod("a"), web, testbed.DualStack)
		before := everything(n)

		r := doctor(n)
		testbed.Equal(n, "findings", fmt.Sprint(r.Findings), "[]")
		testbed.Equal(n, "back end", r.BackEnds[0].Network+" "+r.BackEnds[0].Store, "pods "+string(n.Store))
		testbed.Equal(n, "first candidate", r.Candidates[0].Path+" "+r.Candidates[0].Verdict, "/usr/sbin/iptables chosen")
		testbed.Equal(n, "the node", everything(n), before)
	})
}

func TestDoctorLeavesNoTraceOnANewNode(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		before := everything(n)
		doctor(n).finds("warning", "no-conflist", confDir)
		n.Command("list").OK()
		repair(n, "--dry-run").OK()
		testbed.Equal(n, "the node", everything(n), before)
	})
}

func TestDoctorNamesABrokenIptablesThoughNftablesStandsIn(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.KubeletUses(testbed.Legacy)
		n.Install(testbed.Broken)
		r := doctor(n)
		r.finds("error", "no-usable-iptables", "binary-broken", testbed.BrokenLibrary)
		r.lacks("no-back-end")
		testbed.Equal(n, "mode and back end", r.Mode+" "+r.BackEnds[0].Store, "legacy nftables")
		n.Contains(r.Reason, "kubelet")
		testbed.Equal(n, "verdict", r.Candidates[0].Verdict, "binary-broken")

		writeConflist(n, shimWith(`"backend": "iptables"`))
		doctor(n).finds("error", "no-back-end", testbed.BrokenLibrary)
	})
}

func TestDoctorNamesAnIptablesOfTheWrongMode(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.KubeletUses(testbed.Legacy)
		n.Install(testbed.NFTOnly)
		doctor(n).finds("error", "no-usable-iptables", "mode-mismatch")
		n.Install(testbed.Empty)
		doctor(n).finds("error", "no-usable-iptables", "binary-missing")
	})
}

func TestDoctorFindsRulesInBothModes(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.KubeletUses(testbed.IptablesNFT)
		doctor(n).lacks("split-modes")
		n.Sh("iptables-legacy -A INPUT -j ACCEPT")
		doctor(n).finds("warning", "split-modes", "iptables-legacy-save")
	})
}

// Other releases of iptables cannot be had here, so this one only says that it is another.
func posingAs(version string) string {
	return `rm /usr/sbin/iptables /usr/sbin/iptables-restore
		printf '#!/bin/sh\necho "iptables ` + version + ` (nf_tables)"\n' >/usr/sbin/iptables
		chmod +x /usr/sbin/iptables; ln -s iptables /usr/sbin/iptables-restore`
}

func TestDoctorComparesTheContainersVersionWithTheHosts(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		doctor(n, n.InContainer(testbed.NFTOnly)).lacks("versions-differ")
		r := doctor(n, n.InContainer(testbed.NFTOnly, posingAs("v1.8.2")))
		r.finds("warning", "versions-differ", "(host)", "v1.8.2 (here)")
		r.finds("warning", "known-bad-version", "v1.8.2", "duplicate")
	})
}

func TestDoctorFindsALockFileThatIsNotTheHosts(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		doctor(n, n.InContainer(testbed.LegacyOnly)).lacks("lock-not-shared")
		ownLock := "touch /run/own.lock " + testbed.XtablesLock + "; mount --bind /run/own.lock " + testbed.XtablesLock
		doctor(n, n.InContainer(testbed.LegacyOnly, ownLock)).finds("warning", "lock-not-shared", testbed.XtablesLock)
	})
}

func TestDoctorNamesWhoHoldsTheLock(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		release := n.HoldLock()
		r := doctor(n)
		r.finds("warning", "lock-held", "PID 1 (operating.test)")
		r.lacks("no-usable-iptables", "no-back-end", "missing-rules")
		release()
		doctor(n).lacks("lock-held")
	})
}

func TestDoctorNamesAMissingCapability(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		doctor(n, testbed.Without("net_admin")).finds("error", "missing-capability", "CAP_NET_ADMIN")
		doctor(n, testbed.Without("net_raw")).finds("error", "missing-capability", "CAP_NET_RAW")
	})
}

func TestDoctorFindsForwardingOff(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("echo 0 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding")
		doctor(n).finds("warning", "forwarding-off", "net.ipv4.ip_forward")
		n.Add(n.Pod("a"), web, testbed.DualStack)
		n.Client.Expect(webPort, testbed.Nobody)
		r := doctor(n)
		r.finds("error", "forwarding-off", "net.ipv4.ip_forward")
		r.finds("error", "forwarding-off", "net.ipv6.conf.all.forwarding")
	})
}

// A real packet is the judge of each case.
func TestDoctorFindsAForwardPolicyThatDropsThePod(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.Sh("ip link add docker0 type bridge")
		for rules, passes := range map[string]bool{
			"": false,
			"-i docker0 ! -o docker0 -j ACCEPT; A -o docker0 -j ACCEPT": false,
			"-m mark --mark 0x4000/0x4000 -j ACCEPT":                    false,
			"-s 10.88.0.0/16 -j ACCEPT; A -i br0 -j ACCEPT":             false,
			"-d 10.77.0.0/16 -j ACCEPT; A -p udp -j ACCEPT":             false,
			"-p tcp --dport 22 -j ACCEPT":                               false,
			"-d 10.88.0.0/16 -j ACCEPT":                                 true,
			"-i lan0 -o br+ -p tcp --dport 80 -j ACCEPT":                true,
			"-m conntrack --ctstate DNAT -j ACCEPT":                     true,
			"-m state --state NEW -j ACCEPT":                            true,
		} {
			n.Sh(fmt.Sprintf(`A() { [ $# = 0 ] || %s -A PODS "$@"; }
				%[1]s -F; %[1]s -X; %[1]s -P FORWARD DROP; %[1]s -N PODS; %[1]s -A FORWARD -j PODS
				A -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; A %s`, n.Store, rules))
			n.Logf("with %q", rules)
			if passes {
				n.Client.Expect(webPort, "a:80")
				doctor(n).lacks("forward-drop")
			} else {
				n.Client.Expect(webPort, testbed.Nobody)
				doctor(n).finds("error", "forward-drop", string(n.Store), pod.IPv4)
			}
		}
	}, testbed.Legacy, testbed.IptablesNFT)
}

func TestDoctorNamesAMissingKernelFeature(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Install(testbed.NFTOnly)
		n.Denying(testbed.NoNftables, func() {
			r := doctor(n)
			r.finds("error", "missing-kernel-feature", "nf_tables")
			testbed.Equal(n, "back end", r.BackEnds[0].Store, "")
		})
		n.Install(testbed.LegacyDefault)
		n.Denying(testbed.NoNftables, func() { doctor(n).finds("warning", "missing-kernel-feature", "nf_tables") })
	})
}

func TestDoctorSaysThatItCannotReadAStore(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		n.Denying(testbed.NoMemoryForLegacy, func() { doctor(n).finds("error", "unreadable-rules", "legacy nat table", "cannot allocate memory") })
	})
}
