// Package loopback lets the node reach host ports at 127.0.0.1, and keeps everybody else out of 127.0.0.0/8.
//
// The first takes route_localnet on the pod's interface, which by itself lets that link reach the node's loopback
// services. A firewall rule against that would go with the next reload, while the sysctl stays. So xfrm policies
// block the traffic: they are no part of the firewall, and the kernel checks them against the addresses on the wire.
package loopback

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

const (
	confDir       = "/proc/sys/net/ipv4/conf"
	routeLocalnet = "route_localnet"
	// disablePolicy exempts an interface from every xfrm policy. The kernel sets it on lo.
	disablePolicy = "disable_policy"
)

// State is what the node lacks.
type State struct {
	// Err says why the node, or one of the links, cannot be protected. Its route_localnet is then left alone.
	Err error

	// unprotected is an interface that has or needs route_localnet, while a policy is missing.
	unprotected string
	// unrouted are the links that need route_localnet, and do not have it.
	unrouted []string
}

// Observe looks at the links that must route 127.0.0.0/8. Given none, it looks for one that already does.
func Observe(links []string) (s State) {
	for _, link := range links {
		if isOn(link, disablePolicy) {
			s.Err = cannotProtect(link+" has disable_policy set", "set it to 0 there and for \"all\"")
			continue
		}
		s.unprotected = link
		if !isOn(link, routeLocalnet) {
			s.unrouted = append(s.unrouted, link)
		}
	}
	if s.unprotected == "" {
		s.unprotected = firstOpenLink()
	}
	if s.unprotected == "" {
		return s
	}

	complete, err := hasPolicies()
	if complete {
		s.unprotected = ""
	} else if err == nil {
		err = cmp.Or(checkExemptions(), checkPrecedence())
	}
	if err != nil {
		return State{Err: err}
	}
	return s
}

// Fault says what Apply would put right. It is empty if there is nothing that it could.
func (s State) Fault() string {
	switch {
	case len(s.unrouted) > 0:
		return "route_localnet is off on " + s.unrouted[0]
	case s.unprotected != "":
		return "no xfrm policy keeps " + s.unprotected + " from the node's 127.0.0.0/8"
	}
	return ""
}

// Apply adds the policies, and only then sets route_localnet. It needs no lock. Its error includes Err.
func (s State) Apply(host mountns.Namespace) error {
	if s.unprotected != "" {
		if err := addPolicies(); err != nil {
			return err
		}
	}
	for _, link := range s.unrouted {
		set := func() error { return os.WriteFile(filepath.Join(confDir, link, routeLocalnet), []byte("1"), 0) }
		// A container's /proc/sys is often read-only. The host's shows the same network namespace.
		if err := set(); err != nil && host.Do(set) != nil {
			failure := cause.Wrap(cause.PermissionDenied, err).WithRemedy("set route_localnet to 1 on " + link)
			s.Err = errors.Join(s.Err, failure)
		}
	}
	return s.Err
}

// Purge removes the policies, unless an interface still has route_localnet. That is never turned off, since stock
// portmap or the operator may rely on it.
func Purge() error {
	if firstOpenLink() != "" {
		return nil
	}
	return deletePolicies()
}

// firstOpenLink finds an interface that has route_localnet, and that the policies would apply to.
func firstOpenLink() string {
	links, _ := os.ReadDir(confDir) // without /proc, nobody can have set it
	for _, entry := range links {
		link := entry.Name()
		if link != "all" && link != "default" && isSet(link, routeLocalnet) && !isOn(link, disablePolicy) {
			return link
		}
	}
	return ""
}

// isOn reports whether a setting is in effect on an interface.
func isOn(link, setting string) bool { return isSet(link, setting) || isSet("all", setting) }

func isSet(link, setting string) bool {
	value, _ := os.ReadFile(filepath.Join(confDir, link, setting)) // the interface may be gone
	return len(value) > 0 && value[0] != '0'
}

func cannotProtect(reason, remedy string) error {
	return cause.New(cause.KernelUnsupported, "xfrm policies cannot protect 127.0.0.0/8: "+reason).WithRemedy(remedy)
}
