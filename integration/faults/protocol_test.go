package faults

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestStatusFailsOnlyWhenNoAddCouldSucceed(t *testing.T) {
	Run(t, func(n *Node) {
		Equal(n, "a healthy node's answer", n.Call(Status, nil).OK().Stdout, "")
		n.Call(Status, nil, Without("net_admin")).Refused(notAvailable, "permission-denied: ", "CAP_NET_ADMIN")
		n.Call(Status, nil, Config(`"markMasqBit": 99`)).Refused(notAvailable, "invalid-config: ", "markMasqBit")

		n.Install(Broken)
		n.Call(Status, nil).OK()
		Equal(n, "the store that stands in", logged(n, "STATUS done").Store, string(Nftables))
		n.Call(Status, nil, onlyIptables).Refused(notAvailable, "binary-broken: ", BrokenLibrary)
		n.Call(Status, nil, Config(`"conditionsV4": ["ip", "saddr", "192.0.2.2"]`)).Refused(notAvailable, "binary-missing: ", "nft program")
	})
}

func TestStatusSucceedsWithOneUsableFamily(t *testing.T) {
	Run(t, func(n *Node) {
		n.Sh("rm /usr/sbin/iptables*")
		n.Call(Status, nil, onlyIptables).OK()
	})
}

func TestProtocolErrorsHaveTheCodesThatStockGives(t *testing.T) {
	type call struct {
		verb   Verb
		option Option
	}
	calls := map[string]call{
		"an unknown verb":        {"MOVE", port80},
		"no container":           {Add, Env("CNI_CONTAINERID", "")},
		"a bad container":        {Add, Env("CNI_CONTAINERID", "a b")},
		"no namespace":           {Add, Env("CNI_NETNS", "")},
		"the node's namespace":   {Add, Env("CNI_NETNS", "/proc/1/ns/net")},
		"no interface":           {Check, Env("CNI_IFNAME", "")},
		"a long interface":       {Add, Env("CNI_IFNAME", "sixteen-letters!")},
		"a slash in interface":   {Add, Env("CNI_IFNAME", "a/b")},
		"no path":                {GC, Env("CNI_PATH", "")},
		"no path for STATUS":     {Status, Env("CNI_PATH", "")},
		"no request":             {Add, Stdin("")},
		"broken JSON":            {Add, Stdin(`{"name": "pods"`)},
		"broken JSON for STATUS": {Status, Stdin(`{`)},
		"a list for a request":   {Add, Stdin(`[]`)},
		"no name":                {Add, Config(`"name": null`)},
		"no name for STATUS":     {Status, Config(`"name": null`)},
		"a bad name":             {Add, Config(`"name": "a/b"`)},
		"a number for a name":    {Add, Config(`"name": 7`)},
		"a number for a version": {Add, Config(`"cniVersion": 1`)},
		"an unknown version":     {Add, Config(`"cniVersion": "9.9.9"`)},
		"CHECK before 0.4.0":     {Check, Config(`"cniVersion": "0.3.1"`)},
		"GC before 1.1.0":        {GC, Config(`"cniVersion": "1.0.0"`)},
		"STATUS before 1.1.0":    {Status, Config(`"cniVersion": "1.0.0"`)},
	}
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		for name, c := range calls {
			// Stock prints its result before it refuses the node's namespace.
			printed := n.Call(c.verb, web, c.option, Stock).Stdout
			stock := Decode[CNIError](n, printed[strings.LastIndex(printed, "{\n    \"code\""):])
			reply := n.Call(c.verb, web, port80, c.option)
			if ours := Decode[CNIError](n, reply.Stdout); reply.Exit != 1 || ours.Code != stock.Code || !strings.HasPrefix(ours.Msg, "invalid-config: ") {
				n.Errorf("%s: we say %+v, and stock says %+v", name, ours, stock)
			}
		}
		expectIn(n, web, nowhere)
	})
}

func TestAnOversizeRequestIsRefusedWithoutBeingReadWhole(t *testing.T) {
	Run(t, func(n *Node) {
		endless := Via("sh", "-c", `yes | "$@"`, "-")
		n.Call(Add, n.Ghost("web"), endless).Refused(badConfig, "over 32 MiB")
	})
}

func TestPathsThatOthersCouldChangeAreRefusedAndNeverUsed(t *testing.T) {
	Run(t, func(n *Node) {
		n.Sh("mkdir -m 777 /opt/open; mkdir -m 1777 /opt/sticky; mkdir /opt/open/own; ln -s open /opt/link")
		web := n.Ghost("web")

		for _, bad := range [][2]string{
			{"dataDir", "/opt/open"}, {"dataDir", "/opt/open/own"}, {"dataDir", "/opt/sticky/new"}, {"dataDir", "/opt/link/new"}, {"dataDir", "opt"},
			{"logFile", "/opt/open/a.log"}, {"logFile", "/opt/sticky/a.log"}, {"logFile", "/opt/profile"}, {"logFile", "a.log"},
			{"hostRoot", "/opt/open"}, {"hostRoot", "/opt/absent"}, {"hostRoot", "opt"},
		} {
			setting := Config(fmt.Sprintf("%q: %q", bad[0], bad[1]))
			n.Call(Add, web, port80, setting).Refused(badConfig, "invalid-config: ", bad[0], bad[1])
			n.Contains(n.Del(web, setting).Stderr, bad[0])
		}

		expectIn(n, web, nowhere)
		Equal(n, "what /opt holds", n.Sh("cd /opt; find * | sort | xargs"), "link open open/own sticky\n")
	})
}

func TestAnotherContainersRootIsNoHostRoot(t *testing.T) {
	Run(t, func(n *Node) {
		n.Sh("mkdir /opt/image")
		container := n.Spawn([]string{"unshare", "--mount", "sh", "-ec", "mount -t tmpfs -o mode=755 none /opt/image; touch /run/started; sleep 600"})
		defer container.Kill()
		eventually(n, "the container starts", func() bool { return exists("/run/started") })
		web := n.Ghost("web")

		for _, key := range []string{"hostRoot", "dataDir"} {
			setting := Config(fmt.Sprintf(`%q: "/proc/%d/root/opt/image"`, key, container.PID()))
			n.Call(Add, web, port80, setting).Refused(badConfig, key, "another process")
		}
		n.Add(web, port80, Config(`"hostRoot": "/proc/1/root"`), n.InContainer(Empty))
		expectIn(n, web, IptablesNFT)
	})
}

func TestSafePathsAreUsed(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80, Config(`"dataDir": "/opt/a/data", "logFile": "/opt/b/ports.log"`))
		Equal(n, "the record", exists(fileOf("/opt/a/data/records", web)), true)
		n.Contains(n.Sh("cat /opt/b/ports.log"), "ADD done")
		Equal(n, "the usual places", exists(DataDir) || exists(LogFile), false)
	})
}
