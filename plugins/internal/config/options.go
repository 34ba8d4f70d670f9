package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const (
	defaultMarkBit = 13
	maxChainLength = 28
)

// Options returns stock portmap's keys.
func (r *Request) Options() (o hostport.Options, err error) {
	var errs [7]error
	var v4, v6 hostport.Engine
	o.SNAT, errs[0] = r.SNAT.flag("snat", true)
	o.MasqAll, errs[1] = r.MasqAll.flag("masqAll", false)
	o.MarkBit, errs[2] = r.markBit()
	o.MarkChain, errs[3] = r.markChain()
	o.ConditionsV4, v4, errs[4] = r.ConditionsV4.conditions("conditionsV4")
	o.ConditionsV6, v6, errs[5] = r.ConditionsV6.conditions("conditionsV6")
	o.Engine, errs[6] = oneOf(r.Backend, "backend", hostport.EngineIptables, hostport.EngineNftables)
	if err := errors.Join(errs[:]...); err != nil {
		return hostport.Options{}, err
	}

	requirements := []requirement{{"backend", r.Backend, o.Engine}, {"conditionsV4", r.ConditionsV4, v4}, {"conditionsV6", r.ConditionsV6, v6}}
	if o.MarkChain != "" {
		requirements = append(requirements, requirement{"externalSetMarkChain", r.MarkChain, hostport.EngineIptables})
	}
	o.Engine, err = commonEngine(requirements)
	return o, err
}

// requirement is a key that may work with one engine only.
type requirement struct {
	key    string
	value  value
	engine hostport.Engine
}

func commonEngine(requirements []requirement) (hostport.Engine, error) {
	var first requirement
	for _, d := range requirements {
		switch {
		case d.engine == "" || d.engine == first.engine:
		case first.engine == "":
			first = d
		default:
			return "", d.value.invalid(d.key, fmt.Sprintf("is for %s, but %s %s is for %s", d.engine, first.key, first.value, first.engine))
		}
	}
	return first.engine, nil
}

func (r *Request) markBit() (uint8, error) {
	if r.MarkMasqBit == nil {
		return defaultMarkBit, nil
	}
	if r.MarkChain != nil {
		return 0, r.MarkMasqBit.invalid("markMasqBit", fmt.Sprintf("cannot go with externalSetMarkChain %s, which sets the mark itself", r.MarkChain))
	}
	bit, err := r.MarkMasqBit.number("markMasqBit", 0, 31)
	return uint8(bit), err
}

func (r *Request) markChain() (string, error) {
	const key = "externalSetMarkChain"
	chain, err := r.MarkChain.text(key)
	if r.MarkChain == nil || err != nil {
		return "", err
	}
	if chain == "" || chain[0] == '-' || string(hostport.RuleIDOf(chain, maxChainLength)) != chain || strings.HasPrefix(chain, "#") {
		return "", r.MarkChain.invalid(key, fmt.Sprintf("must be a chain's name: up to %d letters, digits, dots, dashes and underscores", maxChainLength))
	}
	// A jump to one of these would be a loop, or would keep a pod's chain from being deleted.
	if slices.Contains([]string{"PREROUTING", "INPUT", "OUTPUT", "POSTROUTING", "CNI-HOSTPORT-DNAT", "CNI-HOSTPORT-MASQ"}, chain) || strings.HasPrefix(chain, "CNI-DN-") {
		return "", r.MarkChain.invalid(key, "must be a chain that only sets a mark, such as KUBE-MARK-MASQ")
	}
	return chain, nil
}
