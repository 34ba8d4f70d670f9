package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
)

// maxResultSize bounds the memory of a decoded result, which can be 50 times its text.
const maxResultSize = 2 << 20

// Result is what a plugin returned for a pod, in any CNI version.
type Result struct {
	// Text is the whole result, with the fields that are not read here.
	Text []byte `json:"-"`

	CNIVersion string
	Interfaces []*struct{ Name, Sandbox string }
	IPs        []*resultIP
	Routes     []resultRoute
	// IP4 and IP6 are of the versions before 0.3.0.
	IP4, IP6 *resultIP
}

type resultIP struct {
	Address, IP string
	Interface   *int
	Routes      []resultRoute

	prefix netip.Prefix
}

type resultRoute struct{ Dst string }

// Previous returns prevResult, which a chained plugin cannot do without.
func (r *Request) Previous() (Result, error) {
	const key = "prevResult"
	if r.PrevResult == nil {
		return Result{}, r.PrevResult.invalid(key, "this plugin must come after one that gives the pod its address")
	}
	if len(r.PrevResult) > maxResultSize {
		return Result{}, r.PrevResult.invalid(key, fmt.Sprintf("must not be over %d MiB", maxResultSize>>20))
	}
	result, err := ParseResult(r.PrevResult)
	if wanted, _ := r.Version(); err == nil && result.CNIVersion != wanted {
		result.Text, err = convert(result.Text, wanted)
	}
	if err != nil {
		return result, r.PrevResult.invalid(key, err.Error())
	}
	return result, nil
}

// ParseResult reads a plugin's result.
func ParseResult(text []byte) (Result, error) {
	result := Result{Text: text}
	if json.Unmarshal(text, &result) != nil || slices.Contains(result.Interfaces, nil) || slices.Contains(result.IPs, nil) {
		return Result{}, errors.New("must be a CNI result")
	}
	result.IPs = slices.DeleteFunc(append(result.IPs, result.IP4, result.IP6), func(ip *resultIP) bool { return ip == nil })
	for _, ip := range result.IPs {
		result.Routes = append(result.Routes, ip.Routes...)
		text := cmp.Or(ip.Address, ip.IP)
		ip.prefix, _ = netip.ParsePrefix(text)
		if address := ip.prefix.Addr(); address.Is4In6() {
			ip.prefix = netip.PrefixFrom(address.Unmap(), ip.prefix.Bits()-96)
		}
		if !ip.prefix.IsValid() {
			return Result{}, fmt.Errorf("%.60q must be an address with its prefix length", text)
		}
	}
	return result, nil
}

// convert is for a result that does not say its version, or says a related one.
func convert(text []byte, cniVersion string) ([]byte, error) {
	conf := types.PluginConf{CNIVersion: cniVersion}
	if err := errors.Join(json.Unmarshal(text, &conf.RawPrevResult), version.ParsePrevResult(&conf)); err != nil {
		return nil, err
	}
	converted, err := conf.PrevResult.GetAsVersion(cniVersion)
	if err != nil {
		return nil, err
	}
	return json.Marshal(converted)
}

// Addresses returns the addresses of the pod's interface, with their subnets'
// lengths. An empty name stands for any interface in the pod.
func (r Result) Addresses(name string) (addresses []netip.Prefix) {
	for _, ip := range r.IPs {
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(r.Interfaces) {
			if on := r.Interfaces[*i]; on.Sandbox == "" || name != "" && on.Name != name {
				continue
			}
		}
		addresses = append(addresses, ip.prefix)
	}
	return addresses
}

// Targets returns the first of the interface's addresses in each family.
func (r Result) Targets(name string) (targets []netip.Prefix) {
	addresses := r.Addresses(name)
	for _, is4 := range []bool{true, false} {
		if i := slices.IndexFunc(addresses, func(p netip.Prefix) bool { return p.Addr().Is4() == is4 }); i >= 0 {
			targets = append(targets, addresses[i])
		}
	}
	return targets
}

// DefaultRoutes returns the destinations of the routes that match every address of a family.
func (r Result) DefaultRoutes() (defaults []netip.Prefix) {
	for _, route := range r.Routes {
		if prefix, err := netip.ParsePrefix(route.Dst); err == nil && prefix.Bits() == 0 {
			defaults = append(defaults, prefix.Masked())
		}
	}
	return defaults
}

// NodeLinks names the interfaces that are outside the pod.
func (r Result) NodeLinks() (names []string) {
	for _, link := range r.Interfaces {
		if link.Sandbox == "" && link.Name != "" {
			names = append(names, link.Name)
		}
	}
	return names
}
