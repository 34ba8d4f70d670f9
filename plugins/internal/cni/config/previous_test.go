package config

import (
	"fmt"
	"testing"
)

func TestTargetsAreTheFirstAddressOfEachFamilyOnThePodsInterface(t *testing.T) {
	const links = `"interfaces": [{"name": "eth0"}, {"name": "eth0", "sandbox": "/ns"}, {"name": "eth1", "sandbox": "/ns"}], `
	for members, want := range map[string]string{
		`"ips": []`: "[]",
		`"ips": [{"address": "fd00::2/64"}, {"address": "10.0.0.2/24"}, {"address": "10.0.0.3/24"}]`:              "[10.0.0.2/24 fd00::2/64]",
		links + `"ips": [{"interface": 0, "address": "10.0.0.1/24"}, {"interface": 1, "address": "10.0.0.2/24"}]`: "[10.0.0.2/24]",
		links + `"ips": [{"interface": 2, "address": "10.0.0.2/24"}]`:                                             "[]",
		links + `"ips": [{"interface": -1, "address": "10.0.0.2/24"}, {"interface": 9, "address": "fd00::2/64"}]`: "[10.0.0.2/24 fd00::2/64]",
		`"ip4": {"ip": "10.0.0.2/24"}, "ip6": {"ip": "fd00::2/64"}`:                                               "[10.0.0.2/24 fd00::2/64]",
	} {
		result, err := ParseResult([]byte("{" + members + "}"))
		expect(t, members, fmt.Sprint(result.Targets("eth0")), err, want)
	}
}

func TestResultIsPassedOnInTheRequestsVersion(t *testing.T) {
	for given, want := range map[string]string{
		`{"cniVersion": "1.1.0", "vendor": 1}`:    `{"cniVersion": "1.1.0", "vendor": 1}`,
		`{"ips": [{"address": "10.0.0.2/24"}]}`:   `{"cniVersion":"1.1.0","ips":[{"address":"10.0.0.2/24"}]}`,
		`{"cniVersion": "1.0.0", "routes": null}`: `{"cniVersion":"1.1.0"}`,
	} {
		result, err := request(t, `"cniVersion": "1.1.0", "prevResult": `+given).Previous()
		expect(t, given, string(result.Text), err, want)
	}
}

func TestBadResultIsRefused(t *testing.T) {
	for _, given := range []string{
		`null`, `"10.0.0.2"`, `{"ips": [null]}`, `{"interfaces": [null]}`, `{"ips": [{}]}`, `{"ips": [{"address": "10.0.0.2"}]}`,
		`{"ips": [{"address": "::ffff:10.0.0.2/64"}]}`, `{"cniVersion": "0.2.0"}`,
	} {
		_, err := request(t, `"cniVersion": "1.1.0", "prevResult": `+given).Previous()
		expectRefusal(t, given, err, "prevResult")
	}
}

func TestDefaultRoutesAreFoundInEveryVersion(t *testing.T) {
	for text, want := range map[string]string{
		`{"routes": [{"dst": "10.0.0.0/8"}, null]}`:                        "[]",
		`{"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}`:              "[0.0.0.0/0 ::/0]",
		`{"ip4": {"ip": "10.0.0.2/24", "routes": [{"dst": "0.0.0.0/0"}]}}`: "[0.0.0.0/0]",
	} {
		result, err := ParseResult([]byte(text))
		expect(t, text, fmt.Sprint(result.DefaultRoutes()), err, want)
	}
}
