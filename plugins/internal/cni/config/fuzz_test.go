package config

import (
	"strings"
	"testing"
	"unicode"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Whatever the text, each part gives values that are safe to write in a rule,
// or an error that is safe to print.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		`{"cniVersion": "1.1.0", "name": "pods", "runtimeConfig": {"portMappings": [{"hostPort": 80, "containerPort": 80, "protocol": "udp", "hostIP": "::1"}]},
			"prevResult": {"interfaces": [{"name": "eth0", "sandbox": "/ns"}], "ips": [{"interface": 0, "address": "10.0.0.2/24"}], "routes": [null]}}`,
		`{"cniVersion": "0.2.0", "prevResult": {"cniVersion": "0.1.0", "ip4": {"ip": "10.0.0.2/24", "routes": [{"dst": "0.0.0.0/0"}]}}}`,
		`{"cniVersion": "0.4.0", "prevResult": {"cniVersion": "0.3.1", "ips": [{"version": "6", "address": "fd00::2/64"}], "routes": [null]}}`,
		`{"snat": false, "masqAll": true, "markMasqBit": 31, "backend": "nftables", "conditionsV6": ["ip6 saddr", "{ ::1/128 }", "iifname \"a\""]}`,
		`{"externalSetMarkChain": "KUBE-MARK-MASQ", "conditionsV4": ["!", "-s", "10.0.0.0/8", "--comment=x"]}`,
		`{"iptablesMode": "nft", "hostRoot": "/h", "timeout": "1s", "teardownTimeout": "1m", "dataDir": "/d", "logFile": "/l.log", "logLevel": "warn"}`,
		`{"name": "pods", "delegate": {"type": "bridge"}, "cni.dev/valid-attachments": [{"containerID": "c", "ifname": "eth0"}]}`,
		`{"name": "pods", "runtimeConfig": {"portMappings": [{`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		r, unreadable := Parse(text)
		options, badOptions := r.Options()
		mappings, badMappings := r.Mappings()
		settings, badSettings := r.Settings()
		previous, badPrevious := r.Previous()
		_, badList := r.Valid()
		_, badDelegate := r.Delegation()

		for _, err := range []error{unreadable, badOptions, badMappings, badSettings, badPrevious, badList, badDelegate} {
			if err != nil && (!cause.Is(err, cause.InvalidConfig) || strings.ContainsFunc(cause.Of(err).Summary, unicode.IsControl)) {
				t.Errorf("error %q", err)
			}
		}
		for _, m := range mappings {
			if m.HostPort == 0 || m.ContainerPort == 0 || !m.Protocol.Valid() || m.HostIP.Zone() != "" || m.HostIP.Is4In6() {
				t.Errorf("mapping %+v", m)
			}
		}
		written := options.MarkChain + strings.Join(options.ConditionsV4, "") + strings.Join(options.ConditionsV6, "")
		if options.MarkBit > 31 || strings.ContainsFunc(written, unicode.IsControl) {
			t.Errorf("options %+v", options)
		}
		if settings.Timeout <= 0 || settings.TeardownTimeout <= 0 || settings.DataDir[0] != '/' || !strings.HasSuffix(settings.LogFile, ".log") {
			t.Errorf("settings %+v", settings)
		}
		for _, target := range previous.Targets("eth0") {
			if !target.IsValid() {
				t.Errorf("target %v", target)
			}
		}
	})
}
