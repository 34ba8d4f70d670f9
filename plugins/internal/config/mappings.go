package config

import (
	"bytes"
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
	var ports hostport.PortSet
	var seen map[hostport.Mapping]bool
	for i := 0; decoder.More(); i++ {
		var item mappingDocument
		if decoder.Decode(&item) != nil {
			return nil, list.invalid("portMappings", fmt.Sprintf("item %d must be an object", i))
		}
		mapping, err := item.mapping()
		if err != nil {
			return nil, cause.New(cause.InvalidConfig, fmt.Sprintf("portMappings[%d].%s", i, cause.Of(err).Summary)).WithRemedy("correct the pod's ports")
		}
		// Most lists have no port twice, and need no index.
		port := hostport.Port{Protocol: mapping.Protocol, Number: mapping.HostPort}
		if seen == nil && ports.Has(port) {
			seen = map[hostport.Mapping]bool{}
			for _, earlier := range mappings {
				seen[earlier] = true
			}
		}
		if ports.Add(port); !seen[mapping] {
			mappings = append(mappings, mapping)
		}
		if seen != nil {
			seen[mapping] = true
		}
	}
	return mappings, nil
}

func (d mappingDocument) mapping() (m hostport.Mapping, err error) {
	if m.HostPort, err = d.HostPort.port("hostPort"); err != nil {
		return m, err
	}
	if m.ContainerPort, err = d.ContainerPort.port("containerPort"); err != nil {
		return m, err
	}
	if m.Protocol, err = d.Protocol.protocol("protocol"); err != nil {
		return m, err
	}
	m.HostIP, err = d.HostIP.address("hostIP")
	return m, err
}

func (v value) port(key string) (uint16, error) {
	number, err := v.number(key, 1, 65535)
	return uint16(number), err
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
