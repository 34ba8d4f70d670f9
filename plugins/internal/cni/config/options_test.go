package config

import (
	"strings"
	"testing"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

func TestOptionsHaveStocksDefaultsAndMayDemandABackEnd(t *testing.T) {
	const iptables, nftables = hostport.EngineIptables, hostport.EngineNftables
	for members, want := range map[string]hostport.Options{
		``:                                 {SNAT: true, MarkBit: 13},
		`"snat": null, "conditionsV4": []`: {SNAT: true, MarkBit: 13},
		`"SNAT": false, "masqall": true`:   {MasqAll: true, MarkBit: 13},
		`"snat": false, "externalSetMarkChain": ""`:            {MarkBit: 13},
		`"masqAll": true, "masqAll": null`:                     {SNAT: true, MasqAll: true, MarkBit: 13},
		`"conditionsV4": ["-4"], "conditionsV6": ["-6", "-f"]`: {SNAT: true, MarkBit: 13, Engine: iptables, ConditionsV6: []string{"-f"}},
		`"markMasqBit": 0`:                                     {SNAT: true},
		`"backend": "NFTables"`:                                {SNAT: true, MarkBit: 13, Engine: nftables},
		`"externalSetMarkChain": "KUBE-MARK-MASQ"`:             {SNAT: true, MarkBit: 13, Engine: iptables, MarkChain: "KUBE-MARK-MASQ"},
		`"conditionsV4": ["!", "-f"]`:                          {SNAT: true, MarkBit: 13, Engine: iptables, ConditionsV4: []string{"!", "-f"}},
		`"conditionsV6": ["iifname lan0"]`:                     {SNAT: true, MarkBit: 13, Engine: nftables, ConditionsV6: []string{"iifname lan0"}},
	} {
		got, err := request(t, members).Options()
		expect(t, members, got, err, want)
	}
}

func TestBadOptionIsNamed(t *testing.T) {
	for members, message := range map[string]string{
		`"snat": "false"`:                                           `snat "false": must be true or false`,
		`"snat": 0, "masqAll": 1`:                                   `masqAll 1`,
		`"markMasqBit": -1`:                                         `markMasqBit -1: must be a whole number from 0 to 31`,
		`"backend": ""`:                                             `backend "": must be "iptables" or "nftables"`,
		`"externalSetMarkChain": ""`:                                `must be a chain's name`,
		`"externalSetMarkChain": "-F"`:                              `must be a chain's name`,
		`"externalSetMarkChain": "A B"`:                             `must be a chain's name`,
		`"externalSetMarkChain": "OUTPUT"`:                          `only sets a mark`,
		`"externalSetMarkChain": "CNI-DN-1"`:                        `only sets a mark`,
		`"externalSetMarkChain": "` + strings.Repeat("A", 29) + `"`: `up to 28`,
		`"externalSetMarkChain": "A", "markMasqBit": 13`:            `cannot go with externalSetMarkChain "A"`,
		`"externalSetMarkChain": "A", "conditionsV4": ["iif lo"]`:   `is for iptables, but conditionsV4 ["iif lo"] is for nftables`,
		`"backend": "nftables", "conditionsV6": ["-f"]`:             `conditionsV6 ["-f"]: is for iptables`,
	} {
		_, err := request(t, members).Options()
		expectRefusal(t, members, err, message)
	}
}

func TestSettingsAreReadInAnyLetterCase(t *testing.T) {
	got, err := request(t, `"IptablesMode": "Legacy", "hostroot": "/run/host/", "timeout": "2M", "teardownTimeout": "1.5s",
		"dataDir": "/srv//a/../b", "logFile": "/srv/x.log", "logLevel": "DEBUG"`).Settings()
	expect(t, "all", got, err, Settings{
		Mode: xtables.Legacy, HostRoot: "/run/host", Timeout: 2 * time.Minute, TeardownTimeout: 1500 * time.Millisecond,
		DataDir: "/srv/b", LogFile: "/srv/x.log", LogLevel: logrus.DebugLevel,
	})

	got, err = request(t, `"iptablesMode": "auto", "dataDir": "", "timeout": null`).Settings()
	expect(t, "none", got, err, Defaults())
}

func TestBadSettingIsNamedAndKeepsItsDefault(t *testing.T) {
	for _, member := range []string{
		`"iptablesMode": "nftables"`, `"hostRoot": "host"`, `"hostRoot": 7`, `"timeout": 30`, `"timeout": "30"`, `"timeout": "0s"`,
		`"teardownTimeout": "soon"`, `"dataDir": "/a\nb"`, `"logFile": "/etc/motd"`, `"logFile": "/a.log/.."`, `"logLevel": "panic"`,
	} {
		got, err := request(t, member).Settings()
		expectRefusal(t, member, err, strings.Replace(member[1:], `": `, " ", 1))
		expect(t, member, got, nil, Defaults())
	}
}
