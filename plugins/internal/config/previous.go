package config

import (
	"encoding/json"
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
)

// Result is what a plugin returned for a pod.
type Result struct {
	// Given is in the version in which it came.
	Given   types.Result
	current *current.Result
}

// Previous returns prevResult, which a chained plugin cannot do without.
func (r *Request) Previous() (Result, error) {
	const key = "prevResult"
	if r.PrevResult == nil {
		return Result{}, r.PrevResult.refuse(key, "this plugin must come after one that gives the pod its address")
	}
	cniVersion, _ := r.Version()
	result, err := ParseResult(cniVersion, r.PrevResult)
	if err != nil {
		return Result{}, r.PrevResult.refuse(key, err.Error())
	}
	return result, nil
}

// ParseResult reads a result of a CNI version.
func ParseResult(cniVersion string, text []byte) (Result, error) {
	// The library's conversions follow a null without looking.
	var lists struct{ Interfaces, IPs, Routes []*struct{} }
	if json.Unmarshal(text, &lists) == nil && slices.Contains(slices.Concat(lists.Interfaces, lists.IPs, lists.Routes), nil) {
		return Result{}, errors.New("a list in it holds a null")
	}
	conf := types.PluginConf{CNIVersion: cniVersion}
	if json.Unmarshal(text, &conf.RawPrevResult) != nil || conf.RawPrevResult == nil {
		return Result{}, errors.New("must be an object")
	}
	if err := version.ParsePrevResult(&conf); err != nil {
		return Result{}, err
	}
	converted, err := current.NewResultFromResult(conf.PrevResult)
	return Result{conf.PrevResult, converted}, err
}

// Addresses returns the addresses of the pod's interface, with their subnets'
// lengths. An empty name stands for any interface in the pod.
func (r Result) Addresses(name string) (addresses []netip.Prefix) {
	if r.current == nil {
		return nil
	}
	for _, ip := range r.current.IPs {
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(r.current.Interfaces) {
			if on := r.current.Interfaces[*i]; on.Sandbox == "" || name != "" && on.Name != name {
				continue
			}
		}
		if address, err := netip.ParsePrefix(ip.Address.String()); err == nil {
			addresses = append(addresses, address)
		}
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

// NodeLinks names the interfaces that are outside the pod.
func (r Result) NodeLinks() (names []string) {
	for _, link := range r.current.Interfaces {
		if link.Sandbox == "" && link.Name != "" {
			names = append(names, link.Name)
		}
	}
	return names
}
