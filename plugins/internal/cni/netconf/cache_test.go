package netconf

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// cacheOf writes one file for each container, and reads them back.
func cacheOf(t *testing.T, files map[string]string) []CachedAttachment {
	dir := filepath.Join(t.TempDir(), "results")
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	for container, text := range files {
		if err := os.WriteFile(filepath.Join(dir, "n-"+container+"-eth0"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return readCache(dir)
}

// cacheFile is as containerd 1.6 writes it, with the namespace only in the result.
func cacheFile(container, conflist string) string {
	return fmt.Sprintf(`{"kind": "cniCacheV1", "containerId": %q, "config": %q, "ifName": "eth0", "networkName": "n",
		"cniArgs": [["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "web"]],
		"capabilityArgs": {"portMappings": [{"HostPort": 8080, "ContainerPort": 80, "Protocol": "tcp", "HostIP": ""}]},
		"result": {"cniVersion": "0.4.0", "interfaces": [{"name": "cni0"}, {"name": "eth0", "sandbox": "/proc/self/ns/net"}],
			"ips": [{"version": "4", "address": "10.0.0.2/24", "interface": 1}]}}`, container, base64.StdEncoding.EncodeToString([]byte(conflist)))
}

func versioned(plugins string) string {
	return `{"cniVersion": "0.4.0", "name": "n", "plugins": [{"type": "ptp"}, ` + plugins + `]}`
}

func TestTheCacheGivesTheRequestThatMappedThePorts(t *testing.T) {
	const capable = `"capabilities": {"portMappings": true}`
	for conflist, ports := range map[string]int{
		versioned(`{"type": "portmap", ` + capable + `}`):                                        1,
		versioned(`{"type": "iptables-shim", ` + capable + `, "delegate": {"type": "portmap"}}`): 1,
		versioned(`{"type": "iptables-shim", "delegate": {"type": "portmap", ` + capable + `}}`): 0,
		versioned(`{"type": "portmap-shim"}`):                                                    0,
		`{"cniVersion": "0.4.0", "name": "n", "type": "portmap", ` + capable + `}`:               1,
	} {
		a := cacheOf(t, map[string]string{"a": cacheFile("a", conflist)})[0]
		request := a.PortMapRequest()
		mappings, badMappings := request.Mappings()
		previous, badResult := request.Previous()
		network, _ := request.Network()
		got := fmt.Sprintln(len(mappings), badMappings, previous.Addresses("eth0"), badResult, network, a.Pod, a.Netns, a.Runs)
		if want := fmt.Sprintln(ports, "<nil> [10.0.0.2/24] <nil> n shop/web /proc/self/ns/net true"); got != want {
			t.Errorf("%s: got %s, want %s", conflist, got, want)
		}
	}
}

func TestADamagedCacheFileHidesNoOther(t *testing.T) {
	good := versioned(`{"type": "portmap"}`)
	var got []string
	for _, a := range cacheOf(t, map[string]string{
		"a": "", "b": cacheFile("b", good)[:90], "c": "null",
		"d": cacheFile("d", "{"),
		"e": strings.Replace(cacheFile("e", good), "10.0.0.2/24", "ten", 1),
		"f": strings.Replace(cacheFile("f", "{"), `{"name": "cni0"}`, "null", 1),
		"z": cacheFile("z", good),
	}) {
		got = append(got, fmt.Sprint(a.Container, a.Addresses, a.PortMapRequest() != nil))
	}
	if want := "d[10.0.0.2/24] false, e[] true, f[] false, z[10.0.0.2/24] true"; strings.Join(got, ", ") != want {
		t.Errorf("got %q, want %s", got, want)
	}
}
