package faults

import (
	"strings"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

func TestDelCleansUpWhateverElseIsWrongWithItsRequest(t *testing.T) {
	const named = `{"cniVersion": "1.1.0", "name": "pods", `
	requests := map[string][]Option{
		"no mappings (rancher-archives/rke#2993)": nil,
		"no result or namespace":                  bare,
		"only the two names":                      {Stdin(`{"name": "pods"}`), Env("CNI_IFNAME", ""), Env("CNI_NETNS", ""), Env("CNI_PATH", "")},
		"a namespace that is gone":                {Env("CNI_NETNS", "/run/netns/gone")},
		"the node's own namespace":                {Env("CNI_NETNS", "/proc/1/ns/net")},
		"an unknown version":                      {Config(`"cniVersion": "9.9.9"`)},
		"bad options":                             {port80, Config(`"markMasqBit": 99, "snat": "x", "backend": "pf", "conditionsV4": 3`)},
		"bad settings":                            {Config(`"teardownTimeout": "soon", "dataDir": "data", "hostRoot": "/absent", "iptablesMode": 4`)},
		"the other mode":                          {Config(`"iptablesMode": "legacy", "backend": "nftables"`)},
		"bad mappings":                            {Config(`"runtimeConfig": {"portMappings": [{"hostPort": -1}, 7]}`)},
		"a bad result":                            {Config(`"prevResult": {"ips": "many"}`)},
		"bad CNI_ARGS":                            {Env("CNI_ARGS", ";;=;x")},
		"an oversize request":                     {Stdin(named + `"x": "` + strings.Repeat("x", 33<<20) + `"}`)},
		"a closed stderr":                         {Config(`"logLevel": 1`), Via("sh", "-c", `exec "$@" 2>&- >&-`, "-")},
		"a stderr that nobody reads":              {Config(`"logLevel": 1`), deafStderr},
	}
	Each(t, func(n *Node) {
		web, other := n.Ghost("web"), n.Ghost("other")
		n.Add(other, Map(9090, 80))
		for name, options := range requests {
			n.Add(web, port80, DualStack)
			reply := n.Call(Del, web, options...)
			if reply.Exit != 0 || reply.Stdout != "" || n.Holds(web, n.Store) || pendingCount() > 0 || exists(fileOf(recordsDir, web)) {
				n.Errorf("with %s, something is left: %s", name, reply)
			}
		}
		expectIn(n, other, n.Store)
	})
}

// deafStderr is a pipe whose reader has gone.
var deafStderr = Via("bash", "-c", `exec 2> >(:); wait $!; exec "$@"`, "-")

// openStdin never closes stdin after the request.
var openStdin = Via("bash", "-c", `fifo=$(mktemp -up /run); mkfifo $fifo; exec 3<>$fifo; cat >&3; exec "$@" <&3`, "-")

func TestDelThatCannotTellWhatToRemoveSaysSoAndRemovesNothing(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80)
		for _, options := range [][]Option{
			{Stdin("")}, {Stdin("{")}, {Stdin("[1]")}, {Stdin("null")}, {Stdin("\x00\xff")}, {Stdin(`{"name": 7}`)}, {Stdin(`{"name": "pods", "x`)},
			{Env("CNI_CONTAINERID", "")}, {Stdin(""), Via("env", "-i", "CNI_COMMAND=DEL")}, {Via("sh", "-c", `exec "$@" <&-`, "-")},
		} {
			n.Contains(n.Del(web, options...).Stderr, "cannot tell what to remove", "invalid-config")
		}
		expectIn(n, web, IptablesNFT)
		Equal(n, "pending teardowns", pendingCount(), 0)
	})
}

func TestDelEndsAndSaysWhyIfStdinNeverCloses(t *testing.T) {
	Run(t, func(n *Node) {
		n.Contains(inTime(n, n.Del(n.Ghost("web"), openStdin), 10*time.Second).Stderr, "DEL ran out of time", "stdin")
	})
}

// rancher/rke2#3361, containerd/containerd#12130
func TestDelSucceedsForAConfigThatAddRefused(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		for _, refused := range []Option{Map(0, 80), Map(70000, 80), port80.On("nowhere"), Config(`"markMasqBit": 32`)} {
			n.Call(Add, web, port80, refused).Refused(badConfig, "invalid-config: ")
			n.Del(web, port80, refused)
		}
		Equal(n, "pending teardowns", pendingCount(), 0)
	})
}

func TestDelNeedsNoBinaryOutsideLegacy(t *testing.T) {
	Each(t, func(n *Node) {
		ours, stocks := n.Ghost("ours"), n.Ghost("stocks")
		n.Add(ours, port80, DualStack)
		n.Add(stocks, Map(8081, 80), DualStack, Stock)
		n.Install(Empty)

		for _, pod := range []*Pod{ours, stocks} {
			Equal(n, "warnings", n.Del(pod, bare...).Stderr, "")
			expectIn(n, pod, nowhere)
		}
		n.Lacks(n.Rules(), "CNI-DN-")
	}, IptablesNFT, Nftables)
}

func TestDelFindsRulesInEveryStoreAtOnce(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80, Stock, n.InContainer(LegacyOnly))
		n.Add(web, port80, Stock)
		n.Add(web, port80, Stock, Config(`"backend": "nftables"`))
		expectIn(n, web, Legacy+" "+IptablesNFT+" "+Nftables)

		n.Del(web)
		expectIn(n, web, nowhere)
	})
}

func TestDelThatCannotCleanUpSaysWhyAndIsFinishedLater(t *testing.T) {
	type fault struct {
		cause    cause.Kind
		evidence string
		// begin returns what makes the DEL meet the fault, beside the node's state.
		begin func(*Node) []Option
	}
	onNode := func(do func(*Node)) func(*Node) []Option {
		return func(n *Node) []Option { do(n); return nil }
	}
	without := func(capability string) func(*Node) []Option {
		return func(*Node) []Option { return []Option{Without(capability)} }
	}
	table(t, Legacy, map[string]fault{
		"no binary":      {cause.BinaryMissing, "in legacy mode", onNode(installing(Empty))},
		"broken binary":  {cause.BinaryBroken, BrokenLibrary, onNode(installing(Broken))},
		"wrong mode":     {cause.ModeMismatch, "is in nft mode", onNode(installing(NFTOnly))},
		"hung binary":    {cause.CommandTimeout, "teardownTimeout", onNode(installing(Hung))},
		"hung restore":   {cause.CommandTimeout, "iptables-restore was killed", onNode(func(n *Node) { beforeRestore(n, "iptables", HungCommand) })},
		"no net_admin":   {cause.PermissionDenied, "CAP_NET_ADMIN", without("net_admin")},
		"no net_raw":     {cause.PermissionDenied, "CAP_NET_RAW", without("net_raw")},
		"no lock file":   {cause.PermissionDenied, "/absent/lock", func(*Node) []Option { return []Option{Env("XTABLES_LOCKFILE", "/absent/lock")} }},
		"odd complaints": {cause.Unknown, "something new", onNode(refusing(1, "something new"))},
	}, func(n *Node, f fault) {
		web := n.Ghost("web")
		n.Add(web, port80)

		reply := inTime(n, n.Del(web, append(f.begin(n), port80, brief)...), shortLimit)

		n.Contains(reply.Stderr, string(f.cause), web.ID)
		failure := logged(n, "DEL could not clean up")
		Equal(n, "cause", failure.Cause, string(f.cause))
		n.Contains(failure.Error, f.evidence)
		n.Contains(n.Sh("cat "+fileOf(pendingDir, web)), string(f.cause))
		Equal(n, "a hung child", n.Running(HungCommand), false)

		n.Install(LegacyDefault)
		catchUp(n)
		expectIn(n, web, nowhere)
		Equal(n, "a record", exists(fileOf(recordsDir, web)), false)
	})
}

func TestABadDiskFailsNothingAndLosesNoTeardown(t *testing.T) {
	const small = "mount -t tmpfs -o size=64k,mode=755 none /var/lib;"
	table(t, Legacy, map[string]string{
		"read-only":             "mount -o remount,bind,ro /var/lib",
		"full":                  small + "cat /dev/zero >/var/lib/filler || true",
		"a file for the folder": "mkdir /var/lib/cni; touch " + DataDir,
		"files for its folders": "mkdir -p " + DataDir + "; touch " + recordsDir + " " + pendingDir,
	}, func(n *Node, spoil string) {
		n.Sh(spoil)
		web := n.Ghost("web")
		n.Contains(n.Add(web, port80).Stderr, "stale-state", "cannot write to "+DataDir)

		n.Install(Broken)
		n.Del(web)
		Equal(n, "pending teardowns", pendingCount(), 1)

		n.Install(LegacyDefault)
		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

func TestAddAndDelWorkWithNowhereToWriteAtAll(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Sh("for dir in /run /var/lib /var/log; do mount -o remount,bind,ro $dir; done")

		n.Contains(n.Add(web, port80).Stderr, "going on without locks")
		n.Client.Expect(TCP(8080), "web:80")
		n.Del(web)
		expectIn(n, web, nowhere)
	}, IptablesNFT, Nftables)
}

func TestADelThatCannotBeSavedAsPendingPromisesNothing(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80)
		n.Install(Broken)
		n.Sh("for dir in /run /var/lib; do mount -o remount,bind,ro $dir; done")

		n.Del(web)

		n.Contains(logged(n, "no later call will finish it").Error, "binary-broken: ", "could not be saved as pending", "portmap-shim repair")
	})
}

func TestADiskThatNeverAnswersEndsEveryCallInTime(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		n.Sh("mkdir -p " + recordsDir + "; mkfifo " + fileOf(recordsDir, web))

		add := n.Start(Add, web, port80, Config(`"timeout": "1s"`))
		inTime(n, add.Wait(), 4*time.Second).Refused(internal, "command-timeout: ", "dataDir")

		inTime(n, n.Del(web, brief), shortLimit)
		Equal(n, "pending teardowns", pendingCount(), 1)
	})
}
