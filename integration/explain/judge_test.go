package explain

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// scene is a node, its pod, and the client that judges explain.
type scene struct {
	*testbed.Node
	pod    *testbed.Pod
	client testbed.Place
	target testbed.Target
	family int
	// answer is that of the right pod.
	answer string
}

func (s *scene) pick(ipv4, ipv6 string) string {
	if s.family == 6 {
		return ipv6
	}
	return ipv4
}

func (s *scene) expand(text string) string {
	return strings.NewReplacer(
		"$T", iptablesFor(s.Node, testbed.Target{Address: s.pick(testbed.NodeV4, testbed.NodeV6)}),
		"$IP", s.pick("ip", "ip -6"),
		"$L3", s.pick("ip", "ip6"),
		"$PROTO", s.target.Network,
		"$POD", s.pick(s.pod.IPv4, s.pod.IPv6),
		"$SUBNET", s.pick("10.88.0.0/16", "fd00:88::/64"),
		"$NODE", s.pick(testbed.NodeV4, testbed.NodeV6),
		"$CLIENT", s.pick(testbed.ClientV4, testbed.ClientV6),
		"$FAR", s.pick("203.0.113.7", "2001:db8:7::7"),
	).Replace(text)
}

func (s *scene) sh(script string) {
	s.Helper()
	s.Sh(s.expand(script))
}

// seeded gives each change a source of its own, so that a new entry does not alter the others' runs.
func seeded(name string) *rand.Rand {
	seed, _ := strconv.ParseUint(os.Getenv("EXPLAIN_SEED"), 10, 64)
	return rand.New(rand.NewPCG(seed, uint64(crc32.ChecksumIEEE([]byte(name)))))
}

// TestTheClientJudgesEveryVerdict plays the whole catalogue. EXPLAIN_SEED picks other stores, protocols and families.
func TestTheClientJudgesEveryVerdict(t *testing.T) {
	t.Parallel()
	for _, c := range catalogue() {
		t.Run(c.name, func(t *testing.T) {
			stores := c.stores
			if stores == nil {
				stores = []testbed.Store{testbed.Stores[seeded(c.name).IntN(len(testbed.Stores))]}
			}
			testbed.Each(t, func(n *testbed.Node) { c.judge(c.stage(n)) }, stores...)
		})
	}
}

func (c change) stage(n *testbed.Node) *scene {
	random := seeded(n.Name())
	s := &scene{Node: n, client: n.Client, answer: "a:80", family: cmp.Or(c.family, 4+2*random.IntN(2))}
	s.target = testbed.Target{
		Network: cmp.Or(c.protocol, []string{"tcp", "udp"}[random.IntN(2)]),
		Address: s.pick(testbed.NodeV4, testbed.NodeV6),
		Port:    8080,
	}
	n.Cleanup(func() {
		if n.Failed() {
			n.Logf("EXPLAIN_SEED=%s: %+v", os.Getenv("EXPLAIN_SEED"), s.target)
		}
	})
	if c.config == "" {
		s.pod = webPod(n)
	} else {
		s.pod = webPod(n, testbed.Config(c.config))
	}
	if c.prepare != nil {
		c.prepare(s)
	}
	s.sh(c.script)
	return s
}

func (c change) judge(s *scene) {
	wait := 300 * time.Millisecond
	if c.code == "" {
		wait = 10 * time.Second
	}
	who, _ := s.client.Ask(s.target, wait)
	if answered := who == s.answer; answered != (c.code == "") {
		s.Fatalf("the catalogue is wrong: %q answered", who)
	}
	c.judgeDoctor(s)
	port := fmt.Sprintf("%s:8080/%s", s.pick("0.0.0.0", "[::]"), s.target.Network)
	if c.untraced || c.code == "" {
		explain(s.Node, port).says(cmp.Or(c.code, "ok"))
	}

	r := watchWhile(s.Node, func() { s.client.Ask(s.target, 200*time.Millisecond) }, port).says(cmp.Or(c.code, "ok"))
	for _, part := range c.evidence {
		s.Contains(r.Verdict.Evidence, s.expand(part))
	}
	if c.rule != "" {
		r.blames(r.Verdict.Code, s.expand(c.rule))
	}
	if c.manual || c.code == "" {
		testbed.Equal(s.Node, "commands", strings.Join(r.Verdict.Commands, "\n"), "")
		return
	}
	r.follow()
	s.client.Expect(s.target, s.answer)
}

// judgeDoctor wants silence after a harmless change, and for a fault only the right error, with its pod.
func (c change) judgeDoctor(s *scene) {
	var errors []string
	findings := testbed.Decode[struct {
		Findings []struct {
			Code, Severity, Evidence string
			Ports                    []struct{ Container string }
		}
	}](s.Node, s.Command("doctor", "--json").Stdout).Findings
	for _, f := range findings {
		switch {
		case f.Code == "no-conflist", f.Code == "split-modes", f.Code == "no-usable-iptables":
		case c.code == "":
			s.Errorf("doctor finds %+v", f)
		case f.Severity == "error":
			errors = append(errors, f.Code)
			if !slices.ContainsFunc(f.Ports, func(port struct{ Container string }) bool { return port.Container == s.pod.ID }) {
				s.Errorf("%+v does not name the pod", f)
			}
		}
	}
	testbed.Equal(s.Node, "doctor's errors", strings.Join(slices.Compact(errors), " "), c.finding)
}
