package xtables

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"time"
)

func TestABannerGivesTheVersionAndTheMode(t *testing.T) {
	for banner, want := range map[string]string{
		"iptables v1.4.21\n":                         "v1.4.21 legacy",
		"ip6tables v1.6.2\r\n":                       "v1.6.2 legacy",
		"iptables v1.8.7 (legacy)\n":                 "v1.8.7 legacy",
		"iptables-restore v1.8.11 (nf_tables)\n":     "v1.8.11 nft",
		"iptables v1.4.19.1\n":                       "v1.4.19 legacy",
		"picked a mode\niptables v1.8.9 (nf_tables)": "v1.8.9 nft",
		"":                                     "",
		"iptables v1.8\n":                      "",
		"BusyBox v1.36.1 multi-call binary.\n": "",
	} {
		version, mode, ok := parseBanner(banner)
		if got := strings.TrimSpace(version.String() + " " + string(mode)); got != want || ok != (want != "") {
			t.Errorf("%q: got %q, %t; want %q", banner, got, ok, want)
		}
	}
}

func TestEachVersionGetsTheWaitFlagsThatItHas(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	for _, row := range []struct {
		version        Version
		mode           Mode
		plain, restore string
	}{
		{Version{1, 4, 19}, Legacy, "", ""},
		{Version{1, 4, 21}, Legacy, "-w", ""},
		{Version{1, 6, 0}, Legacy, "-w N", ""},
		{Version{1, 6, 1}, Legacy, "-w N", ""},
		{Version{1, 6, 2}, Legacy, "-w N -W 20000", "-w N -W 20000"},
		{Version{1, 8, 7}, Legacy, "-w N -W 20000", "-w N -W 20000"},
		{Version{1, 8, 8}, Legacy, "-w N", "-w N"},
		{Version{1, 8, 11}, Legacy, "-w N", "-w N"},
		{Version{1, 8, 11}, NFT, "", ""},
	} {
		for tool, want := range map[Tool]string{Plain: row.plain, Restore: row.restore, Save: ""} {
			binary := Binary{Version: row.version, Mode: row.mode}
			flags := waitFlags(ctx, binary, tool)
			if len(flags) > 1 {
				if seconds, _ := strconv.Atoi(flags[1]); seconds > 3000 && seconds <= 3600 {
					flags[1] = "N"
				}
			}
			if got := strings.Join(flags, " "); got != want || waitFlags(WithoutWaiting(ctx), binary, tool) != nil {
				t.Errorf("iptables%s %s (%s): got %q, want %q, and none when it may not wait", tool, row.version, row.mode, got, want)
			}
		}
	}
}

func TestDefectsAreKnownInNftModeOnly(t *testing.T) {
	for patch, want := range map[int]bool{0: true, 3: true, 4: false, 7: true, 8: false, 11: false} {
		version := Version{1, 8, patch}
		nft, legacy := Binary{Mode: NFT, Version: version}.Defect(), Binary{Mode: Legacy, Version: version}.Defect()
		if (nft != "") != want || legacy != "" {
			t.Errorf("%s: nft %q, legacy %q", version, nft, legacy)
		}
	}
}
