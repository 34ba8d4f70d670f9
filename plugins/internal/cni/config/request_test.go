package config

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// request takes an object's members.
func request(t *testing.T, members string) *Request {
	t.Helper()
	r, err := Parse([]byte("{" + members + "}"))
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func expect[T any](t *testing.T, input string, got T, err error, want T) {
	t.Helper()
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, %v; want %+v", input, got, err, want)
	}
}

func expectRefusal(t *testing.T, input string, err error, message string) {
	t.Helper()
	if !cause.Is(err, cause.InvalidConfig) || !strings.Contains(err.Error(), message) {
		t.Errorf("%s: got %v; want invalid-config with %s", input, err, message)
	}
}

func TestRequestMustBeAnObject(t *testing.T) {
	for _, text := range []string{``, `[]`, `"pods"`, `7`, `name: pods`, `{"name": "pods", "x": [1,`, `{} {}`} {
		if r, err := Parse([]byte(text)); r == nil || !errors.Is(err, ErrMalformed) {
			t.Errorf("%q: got %v, %v", text, r, err)
		}
	}
}

func TestOversizeRequestIsNotReadWhole(t *testing.T) {
	source := strings.NewReader(`{"name": "pods", ` + strings.Repeat(" ", SizeLimit+1000))
	r, err := Read(source)

	expectRefusal(t, "oversize", err, "over 32 MiB")
	if name, _ := r.Network(); name != "pods" || source.Len() < 1000 {
		t.Errorf("got network %q, with %d bytes unread", name, source.Len())
	}
}

func TestVersionIsTheFirstUnlessGiven(t *testing.T) {
	for members, want := range map[string]string{``: "0.1.0", `"cniVersion": ""`: "0.1.0", `"CNIVERSION": "1.1.0"`: "1.1.0"} {
		got, err := request(t, members).Version()
		expect(t, members, got, err, want)
	}
}

func TestEmptyGCListIsNotAnAbsentOne(t *testing.T) {
	one := []state.Key{{Network: "pods", Container: "c", Interface: "eth0"}}
	for members, want := range map[string][]state.Key{
		`"x": 1`:                            nil,
		`"cni.dev/valid-attachments": null`: {},
		`"cni.dev/valid-attachments": []`:   {},
		`"cni.dev/valid-attachments": [{"containerID": "c", "ifname": "eth0"}]`:                              one,
		`"cni.dev/valid-attachments": null, "cni.dev/attachments": [{"containerID": "c", "ifname": "eth0"}]`: one,
		`"cni.dev/attachments": [{"containerID": "c", "ifname": "eth0"}]`:                                    one,
	} {
		got, err := request(t, `"name": "pods", `+members).Valid()
		expect(t, members, got, err, want)
	}
	for _, list := range []string{`{}`, `[{}]`, `[null]`, `["c"]`, `[{"containerID": 7}]`} {
		_, err := request(t, `"cni.dev/valid-attachments": `+list).Valid()
		expectRefusal(t, list, err, "cni.dev/valid-attachments")
	}
}

func TestDelegateGetsTheRuntimesKeysInPlaceOfItsOwn(t *testing.T) {
	got, err := request(t, `"name": "pods", "cniVersion": "1.0.0", "timeout": "1s", "runtimeConfig": {"a": 1},
		"delegate": {"type": "bridge", "Name": "inner", "ipMasq": true}`).Delegation()
	expect(t, "bridge", got.Type+" "+string(got.Request), err, `bridge {"cniVersion":"1.0.0","ipMasq":true,"name":"pods","runtimeConfig":{"a":1},"type":"bridge"}`)

	for _, delegate := range []string{`null`, `"bridge"`, `{}`, `{"type": 7}`, `{"type": "../bridge"}`, `{"type": "iptables-shim"}`} {
		_, err := request(t, `"delegate": `+delegate).Delegation()
		expectRefusal(t, delegate, err, "delegate")
	}
}

func TestPodsNameComesFromTheArguments(t *testing.T) {
	for args, want := range map[string]string{
		"":                                    "",
		"K8S_POD_NAMESPACE=default":           "",
		"IgnoreUnknown=1;K8S_POD_NAME=web":    "web",
		"K8S_POD_NAMESPACE=;K8S_POD_NAME=web": "web",
		"K8S_POD_NAME=web;;x;K8S_POD_NAMESPACE=a": "a/web",
	} {
		expect(t, args, PodIn(args), nil, want)
	}
}

func TestValueIsShownOnOneShortHarmlessLine(t *testing.T) {
	for text, want := range map[string]string{
		"[ 1,\r\n\t2 ]":                      "[1,2]",
		"\"\u009b2J\u202e\"":                 `"\u009b2J\u202e"`,
		`"` + strings.Repeat("x", 500) + `"`: `"` + strings.Repeat("x", 119) + "...",
		"":                                   "(absent)",
	} {
		expect(t, text, value(text).String(), nil, want)
	}
}
