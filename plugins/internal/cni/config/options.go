package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const (
	defaultMarkBit = 13
	maxChainLength = 28
)

// A jump to one of notMarkChains would be a loop, or would decide the packet's fate.
var notMarkChains = []string{
	"PREROUTING", "INPUT", "OUTPUT", "POSTROUTING", "CNI-HOSTPORT-DNAT", "CNI-HOSTPORT-MASQ", "CNI-HOSTPORT-SERVICES",
}

// Options returns stock portmap's keys.
func (r *Request) Options() (o hostport.Options, err error) {
	var errs [7]error
	var v4, v6 hostport.Engine
	o.SNAT, errs[0] = r.SNAT.flag("snat", true)
	o.MasqAll, errs[1] = r.MasqAll.flag("masqAll", false)
	o.MarkBit, errs[2] = r.markBit()
	o.MarkChain, errs[3] = r.markChain(o.SNAT)
	o.ConditionsV4, v4, errs[4] = r.ConditionsV4.conditions("conditionsV4", "-4", "--ipv4")
	o.ConditionsV6, v6, errs[5] = r.ConditionsV6.conditions("conditionsV6", "-6", "--ipv6")
	o.Engine, errs[6] = oneOf(r.Backend, "backend", hostport.EngineIptables, hostport.EngineNftables)
	if err := errors.Join(errs[:]...); err != nil {
		return hostport.Options{}, err
	}

	// Some keys work with one engine only.
	required := map[hostport.Engine]string{o.Engine: "backend " + r.Backend.String()}
	required[v4], required[v6] = "conditionsV4 "+r.ConditionsV4.String(), "conditionsV6 "+r.ConditionsV6.String()
	if o.MarkChain != "" {
		required[hostport.EngineIptables] = "externalSetMarkChain " + r.MarkChain.String()
	}
	switch iptables, nftables := required[hostport.EngineIptables], required[hostport.EngineNftables]; {
	case iptables != "" && nftables != "":
		return o, cause.New(cause.InvalidConfig, iptables+": is for iptables, but "+nftables+" is for nftables")
	case iptables != "":
		o.Engine = hostport.EngineIptables
	case nftables != "":
		o.Engine = hostport.EngineNftables
	}
	return o, nil
}

func (r *Request) markBit() (uint8, error) {
	if r.MarkMasqBit == nil {
		return defaultMarkBit, nil
	}
	if r.MarkChain != nil {
		problem := fmt.Sprintf("cannot go with externalSetMarkChain %s, which sets the mark itself", r.MarkChain)
		return 0, r.MarkMasqBit.invalid("markMasqBit", problem)
	}
	bit, err := r.MarkMasqBit.number("markMasqBit", 0, 31)
	return uint8(bit), err
}

func (r *Request) markChain(snat bool) (string, error) {
	const key = "externalSetMarkChain"
	chain, err := r.MarkChain.text(key)
	if r.MarkChain == nil || err != nil || !snat { // nothing is marked without snat
		return "", err
	}
	unquotable := func(r rune) bool { return !unicode.IsPrint(r) || strings.ContainsRune(` "'\`, r) }
	badLength := chain == "" || len(chain) > maxChainLength
	if badLength || strings.ContainsAny(chain[:1], "-!") || strings.ContainsFunc(chain, unquotable) {
		wanted := fmt.Sprintf("must be a chain's name: up to %d bytes, with no space, quote or backslash", maxChainLength)
		return "", r.MarkChain.invalid(key, wanted)
	}
	if slices.Contains(notMarkChains, chain) || strings.HasPrefix(chain, "CNI-DN-") {
		return "", r.MarkChain.invalid(key, "must be a chain that only sets a mark, such as KUBE-MARK-MASQ")
	}
	return chain, nil
}
