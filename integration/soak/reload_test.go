package soak

import (
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// reloadFirewall empties every store.
func (s *soak) reloadFirewall() {
	s.count("reload", "the firewall")
	s.ReloadFirewall()
	s.startKubelet()
	for _, a := range s.attachments {
		a.strays, a.revenant = false, false
	}
	s.afterReload()
}

// afterReload runs repair at once, beside other calls, or leaves it to a later step.
func (s *soak) afterReload() {
	s.turn, s.halfRepaired = s.turn+1, false
	for _, a := range s.attachments {
		a.flushed, a.unranked, a.repaired = true, true, false
	}
	s.verify()
	if beside := s.dice.IntN(6); !s.dice.OneIn(3) {
		s.run(s.anyWeather(), s.moreCalls([]*call{s.repair()}, 1+beside)...)
	}
}

// saveOrLoad does in turn what iptables-persistent and nftables.service do.
func (s *soak) saveOrLoad() {
	save := strings.ReplaceAll("iptables-MODE-save >/run/soak/v4; ip6tables-MODE-save >/run/soak/v6", "MODE", strings.TrimPrefix(string(s.Store), "iptables-"))
	load := strings.NewReplacer("-save >", "-restore <").Replace(save)
	if s.Store == testbed.Nftables {
		save, load = "(echo flush ruleset; nft list ruleset) >/run/soak/ruleset", "nft -f /run/soak/ruleset"
	}
	if s.saved == nil {
		s.count("save", "the ruleset")
		s.Sh(save)
		s.saved = map[*attachment]attachment{}
		for _, trace := range s.kernel.Traces {
			for _, a := range s.mayOwn(trace) {
				s.saved[a] = *a
			}
		}
		return
	}
	s.count("load", "the saved ruleset")
	s.Sh(load)
	for a, then := range s.saved {
		a.revenant, a.disguised, a.strays, a.lingers, a.byStock = true, false, true, true, a.byStock || then.byStock
	}
	s.saved = nil
	s.afterReload()
}
