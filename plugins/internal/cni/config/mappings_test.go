package config

import (
	"net/netip"
	"testing"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

func TestMappingsAreReadInAnySpellingAndCountOnce(t *testing.T) {
	web := hostport.Mapping{Protocol: hostport.TCP, HostPort: 8080, ContainerPort: 80}
	overUDP, onAddress := web, web
	overUDP.Protocol, onAddress.HostIP = hostport.UDP, netip.MustParseAddr("192.0.2.1")
	const ports = `"hostPort": 8080, "containerPort": 80`

	for list, want := range map[string]hostport.Mappings{
		`null`:              nil,
		`[]`:                nil,
		`[{` + ports + `}]`: {web},
		`[{"HostPort": 8080, "CONTAINERPORT": 80, "Protocol": "", "HostIP": "", "name": "http"}]`:           {web},
		`[{` + ports + `, "protocol": "UDP"}]`:                                                              {overUDP},
		`[{` + ports + `, "hostIP": "::ffff:192.0.2.1"}]`:                                                   {onAddress},
		`[{` + ports + `}, {` + ports + `, "protocol": "udp"}, {` + ports + `, "protocol": "TCP"}]`:         {web, overUDP},
		`[{` + ports + `}, {` + ports + `, "hostIP": "192.0.2.1"}, {` + ports + `, "hostIP": "192.0.2.1"}]`: {web, onAddress},
		`[{"hostPort": 65535, "containerPort": 1, "protocol": "sctp"}]`:                                     {{Protocol: hostport.SCTP, HostPort: 65535, ContainerPort: 1}},
	} {
		got, err := request(t, `"runtimeConfig": {"portMappings": `+list+`}`).Mappings()
		expect(t, list, got, err, want)
	}
}

func TestBadMappingIsNamedWithItsPlace(t *testing.T) {
	const ports = `"hostPort": 1, "containerPort": 1`
	for item, message := range map[string]string{
		`7`:                                        "item 1 must be an object",
		`null`:                                     "portMappings[1].hostPort (absent)",
		`{"hostPort": 0}`:                          "portMappings[1].hostPort 0: must be a whole number from 1 to 65535",
		`{"hostPort": 65536}`:                      "hostPort 65536",
		`{"hostPort": 80.5}`:                       "hostPort 80.5",
		`{"hostPort": "80"}`:                       `hostPort "80"`,
		`{"hostPort": 1e99}`:                       "hostPort 1e99",
		`{"hostPort": 1}`:                          "containerPort (absent)",
		`{` + ports + `, "protocol": 6}`:           "protocol 6",
		`{` + ports + `, "protocol": "1"}`:         `protocol "1"`,
		`{` + ports + `, "hostIP": "localhost"}`:   `hostIP "localhost"`,
		`{` + ports + `, "hostIP": "010.0.0.1"}`:   `hostIP "010.0.0.1"`,
		`{` + ports + `, "hostIP": "[::1]"}`:       `hostIP "[::1]"`,
		`{` + ports + `, "hostIP": "fe80::1%lan"}`: "no zone",
	} {
		_, err := request(t, `"runtimeConfig": {"portMappings": [{`+ports+`}, `+item+`]}`).Mappings()
		expectRefusal(t, item, err, message)
	}
}
