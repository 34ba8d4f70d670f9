package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const (
	// maxMappings is every port of two protocols.
	maxMappings = 2 * 65535
	// maxHostIPs counts an address once for each protocol. In nftables each has its own rules and sets, which
	// the kernel handles in quadratic time.
	maxHostIPs = 1024
)

type mappingDocument struct{ HostPort, ContainerPort, Protocol, HostIP scalar }

// Mappings returns runtimeConfig.portMappings, each mapping once.
func (r *Request) Mappings() (hostport.Mappings, error) {
	r.DecodeMappings()
	return r.mappings, r.mappingsErr
}

// DecodeMappings does the work of Mappings, once. With many ports that is worth starting early.
func (r *Request) DecodeMappings() {
	r.decoding.Do(func() { r.mappings, r.mappingsErr = r.portMappings() })
}

func (r *Request) portMappings() (hostport.Mappings, error) {
	runtime, err := decode[struct{ PortMappings value }](r.RuntimeConfig.value, "runtimeConfig", "an object")
	if err != nil {
		return nil, err
	}
	var mappings hostport.Mappings
	seen, hostIPs := map[hostport.Mapping]bool{}, map[hostport.Mapping]bool{}
	err = eachObject(runtime.PortMappings, "portMappings", func(i int, item mappingDocument) error {
		mapping, err := item.mapping()
		if err != nil {
			return badMappings(fmt.Sprintf("[%d].%s", i, cause.Of(err).Summary))
		}
		if !seen[mapping] {
			mappings = append(mappings, mapping)
			seen[mapping] = true
			hostIPs[hostport.Mapping{Protocol: mapping.Protocol, HostIP: mapping.HostIP}] = true
		}
		switch {
		case len(mappings) > maxMappings:
			return badMappings(fmt.Sprintf(": a pod may have at most %d mappings", maxMappings))
		case len(hostIPs) > maxHostIPs:
			return badMappings(fmt.Sprintf(": a pod may have at most %d pairs of hostIP and protocol", maxHostIPs))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return mappings, nil
}

func badMappings(problem string) error {
	return cause.New(cause.InvalidConfig, "portMappings"+problem).WithRemedy("correct the pod's ports")
}

func (d mappingDocument) mapping() (hostport.Mapping, error) {
	hostPort, badHostPort := d.HostPort.number("hostPort", 1, 65535)
	containerPort, badContainerPort := d.ContainerPort.number("containerPort", 1, 65535)
	protocol, badProtocol := d.Protocol.protocol()
	hostIP, badHostIP := d.HostIP.hostIP()
	mapping := hostport.Mapping{
		Protocol: protocol, HostIP: hostIP, HostPort: uint16(hostPort), ContainerPort: uint16(containerPort),
	}
	return mapping, cmp.Or(badHostPort, badContainerPort, badProtocol, badHostIP)
}

func (v value) protocol() (protocol hostport.Protocol, err error) {
	name, err := v.text("protocol")
	if name == "" {
		return hostport.TCP, err
	}
	// iptables takes a protocol's number too, in any of C's notations.
	name = strings.TrimSpace(name)
	if number, err := strconv.ParseUint(strings.TrimPrefix(name, "+"), 0, 8); err == nil {
		name = hostport.Protocol(number).String()
	}
	if protocol.UnmarshalText([]byte(name)) != nil {
		return 0, v.invalid("protocol", `must be "tcp", "udp" or "sctp", or the number of one in quotes`)
	}
	return protocol, nil
}

func (v value) hostIP() (netip.Addr, error) {
	text, err := v.text("hostIP")
	if text == "" {
		return netip.Addr{}, err
	}
	address, err := netip.ParseAddr(text)
	if err != nil || strings.Contains(text, "%") {
		return netip.Addr{}, v.invalid("hostIP", "must be an IP address, with no zone")
	}
	return address.Unmap(), nil
}
