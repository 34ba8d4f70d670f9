package config

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

func conditionsOf(words ...string) (hostport.Engine, error) {
	text, _ := json.Marshal(words)
	_, engine, err := value(text).conditions("conditionsV4", "-4", "--ipv4")
	return engine, err
}

func TestMatchesAreAllowed(t *testing.T) {
	for want, matches := range map[hostport.Engine][]string{
		hostport.EngineIptables: {
			"-s 10.0.0.0/8", "! -d 192.0.2.0/24", "--source 10.0.0.1", "-ieth0", "-f", "-m set --match-set allowed src",
			"-m policy --dir in --pol ipsec", "-m iprange --src-range 10.0.0.1-10.0.0.9", "-m limit --limit 5/s", "-m time --timestart 08:00",
		},
		hostport.EngineNftables: {
			"ip daddr != 192.0.2.0/24", "ip6 saddr fd00::add/128", "ip saddr { 10.0.0.1, 10.0.0.2 }", "ip saddr @drop", "ip saddr @offset2",
			`iifname "log"`, "iifname log0", "iifname eth0-auto", "meta l4proto tcp", "ct status dnat", "ct status != snat,dnat", "limit rate 5/second",
		},
	} {
		for _, match := range matches {
			got, err := conditionsOf(strings.Fields(match)...)
			expect(t, match, got, err, want)
		}
	}
}

func TestAnythingButAMatchIsRefused(t *testing.T) {
	for _, text := range []string{
		"-j DROP", "-jDROP", "--jump=DROP", "--j DROP", "-g OUTPUT", "-f -t raw", "-f --tab=raw", "-M x", "--mod x", "-fj DROP", "-f --",
		"-c 1 1", "-6", "--ipv6", "--pol ACCEPT", "--set 1 1", "-m comment --comment x -j DROP", "-i --comment -j DROP", "-m recent --set -j DROP",
		"drop", "tcp dport 80drop", "ip saddr 10.0.0.1accept", "ip6 saddr ::1drop", "ip6 saddr fd00::/8drop", "tcp dport {80}drop", `iifname "a"drop`,
		"meta mark set 1", "ct status new dnat to 10.0.0.1", "iif lo ; flush ruleset", "iif lo #", "iif $x", `iifname "a\"`, `log prefix "a" drop`, `log prefix "$a"`, "add @seen { ip saddr } drop",
	} {
		_, err := conditionsOf(strings.Fields(text)...)
		expectRefusal(t, text, err, "conditions may only match")
	}
}

func TestConditionsThatCannotBeWrittenDownAreRefused(t *testing.T) {
	for message, lists := range map[string][][]string{
		"one line":        {{"-s", "a\nb"}, {"iif\nlo"}, {"-s", "a\x00"}, {"-m", "comment", "--comment", "a\nb"}},
		"1 to 1000 bytes": {{"-s", ""}, {"-s", strings.Repeat("a", 1001)}},
		"over 48 KiB":     {strings.Fields(strings.Repeat("counter ", 5000))},
		"over 200 words":  {strings.Fields(strings.Repeat("-f ", 201))},
		"in pairs":        {{`iifname "a`}, {"tcp dport { 80"}, {"} {"}},
	} {
		for _, words := range lists {
			_, err := conditionsOf(words...)
			expectRefusal(t, strings.Join(words, " "), err, message)
		}
	}
}
