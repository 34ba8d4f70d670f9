package faults

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// breakage is a lasting fault of a node whose kubelet uses iptables-nft.
type breakage struct {
	cause    cause.Kind
	evidence []string
	do       func(*Node)
}

func installing(sbin Sbin) func(*Node) { return func(n *Node) { n.Install(sbin) } }

func refusing(status int, message string) func(*Node) {
	return func(n *Node) { beforeRestore(n, "iptables", failWith(status, message)) }
}

var breakages = map[string]breakage{
	"missing":    {cause.BinaryMissing, []string{"no usable iptables in nft mode", "/usr/sbin", "install it"}, installing(Empty)},
	"broken":     {cause.BinaryBroken, []string{"/usr/sbin/iptables", "exit status 127", BrokenLibrary, "reinstall"}, installing(Broken)},
	"wrong mode": {cause.ModeMismatch, []string{"no usable iptables in nft mode", "is in legacy mode", "iptablesMode"}, installing(LegacyOnly)},
	"hung":       {cause.CommandTimeout, []string{"/usr/sbin/iptables", "gave no answer"}, installing(Hung)},
	"not executable": {cause.BinaryBroken, []string{"cannot start: permission denied"}, func(n *Node) {
		n.Sh("chmod -x /usr/sbin/xtables-nft-multi")
	}},
	"no restore tool": {cause.BinaryMissing, []string{"/usr/sbin/iptables-restore"}, func(n *Node) {
		n.Sh("rm /usr/sbin/*-restore")
	}},
	"crashing": {cause.BinaryBroken, []string{"exit status 139"}, func(n *Node) {
		beforeRestore(n, "iptables", "kill -SEGV $$")
	}},
	"missing extension": {cause.KernelUnsupported, []string{"Extension DNAT", "kernel module"},
		refusing(4, "Warning: Extension DNAT revision 0 not supported, missing kernel module?")},
	"a native chain in the way": {cause.TableIncompatible, []string{"chain PREROUTING", "native nftables chain"}, func(n *Node) {
		n.Sh("nft 'delete table ip nat; table ip nat { chain PREROUTING { type filter hook input priority 5; }; }'")
	}},
	"incompatible table": {cause.TableIncompatible, []string{"is incompatible", "native nftables rules"},
		refusing(1, "iptables-restore v1.8.9 (nf_tables): table 'nat' is incompatible, use 'nft' tool.")},
}

func TestUnusableIptablesGivesWayToNftablesAndSaysWhy(t *testing.T) {
	table(t, IptablesNFT, breakages, func(n *Node, b breakage) {
		n.KubeletUses(IptablesNFT)
		b.do(n)
		web := n.Pod("web")

		reply := n.Add(web, port80, Config(`"timeout": "16s"`))

		expectIn(n, web, Nftables)
		n.Client.Expect(TCP(8080), "web:80")
		n.Contains(reply.Stderr, "nftables", string(b.cause))
		warning := logged(n, "the rules go to nftables")
		Equal(n, "cause", warning.Cause, string(b.cause))
		n.Contains(warning.Error, b.evidence...)

		n.Call(Check, web, port80).OK()
		Equal(n, "DEL's warnings", n.Del(web).Stderr, "")
		expectIn(n, web, nowhere)
		Equal(n, "a hung child", n.Running(HungCommand), false)
	})
}

func TestADemandForIptablesFailsWithTheCauseAndWritesNothing(t *testing.T) {
	table(t, IptablesNFT, breakages, func(n *Node, b breakage) {
		n.KubeletUses(IptablesNFT)
		b.do(n)
		web := n.Ghost("web")

		n.Call(Add, web, port80, onlyIptables, Config(`"timeout": "16s"`)).Refused(internal, append(b.evidence, string(b.cause)+": ")...)

		expectIn(n, web, nowhere)
		Equal(n, "a record", exists(fileOf(recordsDir, web)), false)
	})
}

func TestOptionsThatOnlyIptablesHasAreADemandForIt(t *testing.T) {
	Run(t, func(n *Node) {
		n.Install(Empty)
		web := n.Ghost("web")
		for _, option := range []string{`"externalSetMarkChain": "MARK-IT"`, `"conditionsV4": ["-s", "192.0.2.2"]`} {
			n.Call(Add, web, port80, Config(option)).Refused(internal, "binary-missing")
		}
		expectIn(n, web, nowhere)
	})
}

func TestAFailureWithNoKnownCauseIsNoReasonToChangeBackEnd(t *testing.T) {
	Run(t, func(n *Node) {
		refusing(1, "something new")(n)
		web := n.Ghost("web")
		n.Call(Add, web, port80).Refused(internal, "unknown: ", "something new", "/usr/sbin/iptables-restore", "portmap-shim doctor")
		expectIn(n, web, nowhere)
	})
}

func TestAFloodOnStderrLeavesRoomForTheRemedy(t *testing.T) {
	Run(t, func(n *Node) {
		beforeRestore(n, "iptables", "yes flood | head -100000 >&2; exit 1")
		n.Call(Add, n.Ghost("web"), port80).Refused(internal, "flood", "portmap-shim doctor")
	})
}

func TestAMissingCapabilityIsNamed(t *testing.T) {
	Each(t, func(n *Node) {
		n.Call(Add, n.Ghost("web"), port80, Without("net_admin")).Refused(internal, "permission-denied: ", "CAP_NET_ADMIN")
	})
}

func TestLegacyWithoutRawSocketsGivesWayToNftables(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		n.Contains(n.Add(web, port80, Without("net_raw")).Stderr, "permission-denied", "CAP_NET_RAW")
		expectIn(n, web, Nftables)
	})
}

func TestAnAddThatFailsInIPv6LeavesNothingInIPv4(t *testing.T) {
	Each(t, func(n *Node) {
		beforeRestore(n, "ip6tables", failWith(1, "refused"))
		web := n.Ghost("web")

		n.Call(Add, web, port80, DualStack).Refused(internal, "ip6tables-restore", "refused")

		expectIn(n, web, nowhere)
		Equal(n, "a record", exists(fileOf(recordsDir, web)), false)
	}, Legacy, IptablesNFT)
}

func TestAnAddThatTimesOutInIPv6LeavesNothingInIPv4(t *testing.T) {
	Each(t, func(n *Node) {
		beforeRestore(n, "ip6tables", HungCommand)
		web := n.Ghost("web")

		inTime(n, n.Call(Add, web, port80, DualStack, brief), shortLimit).Refused(internal, "command-timeout: ", "ip6tables-restore")

		catchUp(n)
		expectIn(n, web, nowhere)
	}, Legacy, IptablesNFT)
}

func TestAKernelThatLacksOnlyIPv6NATMovesBothFamilies(t *testing.T) {
	Each(t, func(n *Node) {
		beforeRestore(n, "ip6tables", failWith(2, "ip6tables-restore: unable to initialize table 'nat'"))
		web := n.Pod("web")

		n.Add(web, port80, DualStack)

		expectIn(n, web, Nftables)
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
	}, Legacy, IptablesNFT)
}
