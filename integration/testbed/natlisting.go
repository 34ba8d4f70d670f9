package testbed

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// NATListing is the host ports in the kernel, read from what the system's tools
// print. It shares no code with the product's own reader.
type NATListing struct {
	// Forwards are those that a packet can reach, each store's in the order in which they match.
	Forwards []ListedForward
	// Traces has an item for each pod's chain or rule, whether a packet can reach it or not.
	Traces []ListedTrace
	// Doubled are the shared jumps that are there more than once.
	Doubled []string
}

// ListedTrace says whose a chain or rule is, as far as it tells.
type ListedTrace struct {
	Store     Store
	Container string
	Address   netip.Addr
}

// ListedForward is one port that a DNAT rule forwards.
type ListedForward struct {
	Of ListedTrace
	Port
}

// ipFamily has the name that nft and the iptables commands begin with, and netfilter's number.
type ipFamily struct {
	name   string
	number byte
}

var ipFamilies = []ipFamily{{"ip", unix.NFPROTO_IPV4}, {"ip6", unix.NFPROTO_IPV6}}

// ListNAT reads both families of the stores.
func (n *Node) ListNAT(stores ...Store) (listing NATListing) {
	n.Helper()
	for _, store := range stores {
		for _, family := range ipFamilies {
			listing.read(n, store, family)
		}
	}
	return listing
}

func (l *NATListing) read(n *Node, store Store, family ipFamily) {
	n.Helper()
	if store != Nftables {
		save := strings.Replace(string(store), "ip", family.name, 1) + "-save"
		l.readSave(store, n.Exec([]string{ToolDir + "/" + save}).OK().Stdout)
		return
	}
	reply := n.Exec([]string{ToolDir + "/nft", "list", "table", family.name, "cni_hostport"})
	if !strings.Contains(reply.Stderr, "No such file") {
		l.readNft(reply.OK().Stdout)
	}
}

// wordAfter returns the word that follows a flag; empty if there is none.
func wordAfter(line, flag string) string {
	_, rest, _ := strings.Cut(line, flag)
	word, _, _ := strings.Cut(rest, " ")
	return strings.Trim(word, "\\\"\n")
}

func portNumber(text string) int {
	number, _ := strconv.Atoi(text) // zero is no port, so no test expects it
	return number
}

// hooked reports whether a chain has the jump, and notes if it has it twice.
func (l *NATListing) hooked(chains map[string][]string, from, jump string) bool {
	count := 0
	for _, line := range chains[from] {
		if strings.HasSuffix(line, jump) {
			count++
		}
	}
	if count > 1 {
		l.Doubled = append(l.Doubled, from+": "+jump)
	}
	return count > 0
}

func (l *NATListing) readSave(store Store, text string) {
	const entry = "CNI-HOSTPORT-DNAT"
	chains := map[string][]string{}
	var podChains []string
	for line := range strings.SplitSeq(text, "\n") {
		if strings.HasPrefix(line, ":CNI-DN-") {
			podChains = append(podChains, wordAfter(line, ":"))
		} else if name := wordAfter(line, "-A "); name != "" {
			chains[name] = append(chains[name], line)
		}
	}
	l.hooked(chains, "POSTROUTING", "-j CNI-HOSTPORT-MASQ")
	reachable := l.hooked(chains, "PREROUTING", "-j "+entry) && l.hooked(chains, "OUTPUT", "-j "+entry)

	type gate struct {
		chain, protocol string
		port            int
	}
	behind, traces := map[gate][]ListedForward{}, map[string]ListedTrace{}
	for _, chain := range podChains {
		trace := ListedTrace{Store: store}
		for _, line := range chains[chain] {
			if to, err := netip.ParseAddrPort(wordAfter(line, "--to-destination ")); err == nil {
				hostIP, _, _ := strings.Cut(wordAfter(line, " -d "), "/")
				port := Port{portNumber(wordAfter(line, "--dport ")), int(to.Port()), wordAfter(line, " -p "), hostIP}
				trace.Address = to.Addr()
				at := gate{chain, port.Protocol, port.Host}
				behind[at] = append(behind[at], ListedForward{trace, port})
			}
		}
		traces[chain] = trace
	}
	for _, line := range chains[entry] {
		chain := wordAfter(line, " -j ")
		trace := traces[chain]
		trace.Container = wordAfter(line, " id: ")
		traces[chain] = trace
		for port := range strings.SplitSeq(wordAfter(line, "--dports "), ",") {
			for _, forward := range behind[gate{chain, wordAfter(line, " -p "), portNumber(port)}] {
				if forward.Of.Container = trace.Container; reachable {
					l.Forwards = append(l.Forwards, forward)
				}
			}
		}
	}
	for _, chain := range podChains {
		l.Traces = append(l.Traces, traces[chain])
	}
}

var (
	nftDNAT  = regexp.MustCompile(`dnat (?:ip6? )?to \[?([0-9a-f.:]+?)\]?:(?:(\d+) |\w+ dport map \{ (.*) \} )comment`)
	nftPorts = regexp.MustCompile(`(tcp|udp|sctp) dport (\d+)`)
)

func (l *NATListing) readNft(text string) {
	chains, chain := map[string][]string{}, ""
	for line := range strings.SplitSeq(text, "\n") {
		if line = strings.TrimSpace(line); strings.HasPrefix(line, "chain ") {
			chain = wordAfter(line, "chain ")
		}
		chains[chain] = append(chains[chain], line)
	}
	reachable := l.hooked(chains, "prerouting", "jump hostports_all") && l.hooked(chains, "output", "jump hostports_all") &&
		l.hooked(chains, "hostports_all", "jump hostports")

	for _, line := range slices.Concat(chains["hostip_hostports"], chains["hostports"], chains["masquerading"]) {
		trace := ListedTrace{Store: Nftables, Container: wordAfter(line, " comment ")}
		if trace.Container == "" {
			continue
		}
		dest, _ := netip.ParseAddr(wordAfter(line, " daddr ")) // zero for "!= ::1" too
		dnat, ports := nftDNAT.FindStringSubmatch(line), nftPorts.FindStringSubmatch(line)
		if strings.Contains(line, " masquerade ") {
			trace.Address = dest
		} else if dnat != nil {
			trace.Address, _ = netip.ParseAddr(dnat[1])
		}
		l.Traces = append(l.Traces, trace)
		if dnat == nil || ports == nil || !reachable {
			continue
		}
		pairs := dnat[3]
		if pairs == "" {
			pairs = ports[2] + " : " + dnat[2]
		}
		for pair := range strings.SplitSeq(pairs, ", ") {
			host, container, _ := strings.Cut(pair, " : ")
			port := Port{Host: portNumber(host), Container: portNumber(container), Protocol: ports[1]}
			if dest.IsValid() {
				port.HostIP = dest.String()
			}
			l.Forwards = append(l.Forwards, ListedForward{trace, port})
		}
	}
}
