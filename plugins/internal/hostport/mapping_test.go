package hostport

import (
	"encoding/json"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func TestMappingsSurviveARecord(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 0))
	hostIPs := []netip.Addr{{}, netip.IPv4Unspecified(), netip.MustParseAddr("2001:db8::1")}
	edges := []uint16{1, 2, 3, 65534, 65535}
	for range 2000 {
		var mappings, read Mappings
		for range dice.IntN(8) {
			mappings = append(mappings, Mapping{Protocols[dice.IntN(3)], hostIPs[dice.IntN(3)], edges[dice.IntN(5)], edges[dice.IntN(5)]})
		}
		text, err := json.Marshal(mappings)
		if err == nil {
			err = json.Unmarshal(text, &read)
		}
		if err != nil || !slices.Equal(read, mappings) {
			t.Fatalf("%v came back from %s as %v (%v)", mappings, text, read, err)
		}
	}
}

func TestEveryPortIsOneItemInARecord(t *testing.T) {
	var mappings, read Mappings
	for port := range uint16(65535) {
		mappings = append(mappings, Mapping{Protocol: UDP, HostPort: port + 1, ContainerPort: port + 1})
	}
	const want = `[{"protocol":"udp","hostPort":1,"containerPort":1,"count":65535}]`
	if text, _ := json.Marshal(mappings); string(text) != want {
		t.Errorf("got %.200s", text)
	}
	if err := json.Unmarshal([]byte(want), &read); err != nil || !slices.Equal(read, mappings) {
		t.Errorf("%d mappings came back (%v)", len(read), err)
	}
}

func TestDamagedMappingsAreRefused(t *testing.T) {
	for _, item := range []string{
		`"protocol":"tcp","hostPort":65535,"containerPort":1,"count":2`,
		`"protocol":"tcp","hostPort":1,"containerPort":65535,"count":2`,
		`"protocol":"tcp","hostPort":0,"containerPort":1,"count":1`,
		`"protocol":"tcp","hostPort":1,"containerPort":1,"count":0`,
		`"protocol":"tcp","hostPort":1,"containerPort":1,"count":-1`,
		`"protocol":"icmp","hostPort":1,"containerPort":1,"count":1`,
		`"hostPort":1,"containerPort":1,"count":1`,
	} {
		var read Mappings
		if err := json.Unmarshal([]byte("[{"+item+"}]"), &read); err == nil {
			t.Errorf("%s was read as %v", item, read)
		}
	}
}

func TestPortSetKeepsProtocolsAndNeighboursApart(t *testing.T) {
	set := &PortSet{}
	set.Add(Port{TCP, 64})
	set.Add(Port{SCTP, 65535})
	for _, c := range []struct {
		set         *PortSet
		protocol    Protocol
		first, last uint16
		want        bool
	}{
		{set, TCP, 64, 64, true},
		{set, TCP, 1, 63, false},
		{set, TCP, 65, 65535, false},
		{set, UDP, 1, 65535, false},
		{set, SCTP, 65000, 65535, true},
		{nil, TCP, 1, 65535, false},
	} {
		if got := c.set.HasAny(c.protocol, c.first, c.last); got != c.want {
			t.Errorf("%s %d-%d: got %v", c.protocol, c.first, c.last, got)
		}
	}
}
