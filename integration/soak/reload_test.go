package soak

import (
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// reloadFirewall empties every store.
func (s *soak) reloadFirewall() {
	s.count("reload", "the firewall")
	s.ReloadFirewall()
	s.startKubelet()
	for _, a := range s.attachments {
		a.flushed, a.unranked = true, false
	}
	s.afterReload()
}

// afterReload runs repair at once, beside other calls, or leaves it to a later step.
func (s *soak) afterReload() {
	s.endTurn()
	if beside := s.dice.IntN(6); !s.dice.OneIn(3) {
		s.run(s.anyWeather(), s.moreCalls([]*call{s.repair()}, 1+beside)...)
	}
}

// saveOrLoad does in turn what iptables-persistent and nftables.service do.
func (s *soak) saveOrLoad() {
	mode := strings.TrimPrefix(string(s.Store), "iptables-")
	save := strings.ReplaceAll("iptables-MODE-save >/run/soak/v4; ip6tables-MODE-save >/run/soak/v6", "MODE", mode)
	load := strings.ReplaceAll(save, "-save >", "-restore <")
	if s.Store == testbed.Nftables {
		save, load = "(echo flush ruleset; nft list ruleset) >/run/soak/ruleset", "nft -f /run/soak/ruleset"
	}
	if s.saved == nil {
		s.count("save", "the ruleset")
		s.Sh(save)
		s.saved = s.listedRules(s.Store)
		return
	}
	s.count("load", "the saved ruleset")
	s.Sh(load)
	// A DEL that was cut short may have got to its end, and then the pod's rules are as stale as any.
	var wanted []rule
	for _, a := range s.those((*attachment).runs) {
		if !slices.ContainsFunc(a.versions, func(ports []testbed.Port) bool { return ports == nil }) {
			wanted = append(wanted, a.rulesFor(a.versions...)...)
		}
	}
	for r := range s.saved {
		if !slices.Contains(wanted, r) {
			s.stale[r] = &staleRule{since: s.turn, age: s.turn}
		}
	}
	for _, a := range s.attachments {
		a.flushed, a.unranked = true, true
	}
	s.saved = nil
	s.afterReload()
}
