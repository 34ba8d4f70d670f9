package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

type mappingDocument struct {
	HostPort      value `json:"hostPort"`
	ContainerPort value `json:"containerPort"`
	Protocol      value `json:"protocol"`
	HostIP        value `json:"hostIP"`
}

// Mappings returns runtimeConfig.portMappings, each mapping once.
func (r *Request) Mappings() (hostport.Mappings, error) {
	runtime, err := decode[struct{ PortMappings value }](r.RuntimeConfig, "runtimeConfig", "an object")
	list := runtime.PortMappings
	if list == nil {
		return nil, err
	}
	// One at a time, so that a long list of nonsense is refused at its start.
	decoder := json.NewDecoder(bytes.NewReader(list))
	if start, _ := decoder.Token(); start != json.Delim('[') {
		return nil, list.invalid("portMappings", "must be a list")
	}
	var mappings hostport.Mappings
	seen := map[hostport.Mapping]bool{}
	for i := 0; decoder.More(); i++ {
		var item mappingDocument
		if decoder.Decode(&item) != nil {
			return nil, list.invalid("portMappings", fmt.Sprintf("item %d must be an object", i))
		}
		mapping, err := item.mapping()
		if err != nil {
			return nil, cause.New(cause.InvalidConfig, fmt.Sprintf("portMappings[%d].%s", i, cause.Of(err).Summary)).WithRemedy("correct the pod's ports")
		}
		if !seen[mapping] {
			mappings, seen[mapping] = append(mappings, mapping), true
		}
	}
	return mappings, nil
}

func (d mappingDocument) mapping() (hostport.Mapping, error) {
	hostPort, badHostPort := d.HostPort.number("hostPort", 1, 65535)
	containerPort, badContainerPort := d.ContainerPort.number("containerPort", 1, 65535)
	protocol, badProtocol := d.Protocol.protocol("protocol")
	hostIP, badHostIP := d.HostIP.address("hostIP")
	mapping := hostport.Mapping{Protocol: protocol, HostIP: hostIP, HostPort: uint16(hostPort), ContainerPort: uint16(containerPort)}
	return mapping, cmp.Or(badHostPort, badContainerPort, badProtocol, badHostIP)
}

func (v value) protocol(key string) (protocol hostport.Protocol, err error) {
	name, err := v.text(key)
	if name == "" {
		return hostport.TCP, err
	}
	if protocol.UnmarshalText([]byte(name)) != nil {
		return 0, v.invalid(key, `must be "tcp", "udp" or "sctp"`)
	}
	return protocol, nil
}

func (v value) address(key string) (netip.Addr, error) {
	text, err := v.text(key)
	if text == "" {
		return netip.Addr{}, err
	}
	address, err := netip.ParseAddr(text)
	if err != nil || strings.Contains(text, "%") {
		return netip.Addr{}, v.invalid(key, "must be an IP address, with no zone")
	}
	return address.Unmap(), nil
}
