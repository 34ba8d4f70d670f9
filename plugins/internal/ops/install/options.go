package install

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// DefaultWrap has the reference plugins, other than portmap, that run iptables.
var DefaultWrap = []string{"bridge", "firewall", "ptp"}

// Options say what the node is to be. A name that they do not ask for is given back.
// BindFlags must be called first.
type Options struct {
	// Wrap has the names that iptables-shim takes.
	Wrap []string
	// AsPortmap gives portmap-shim the name portmap, unless Wrap has that.
	AsPortmap bool
	// BinariesOnly asks for the names that an earlier install took.
	BinariesOnly bool
	// Force goes on where a network might stop working.
	Force bool

	flags *pflag.FlagSet
}

// BindFlags defines the flags that `install` and the agent share.
func (o *Options) BindFlags(flags *pflag.FlagSet) {
	o.flags = flags
	flags.StringSliceVar(&o.Wrap, "wrap", DefaultWrap, "put iptables-shim in the place of these `plugins`; --wrap= means none")
	flags.BoolVar(&o.AsPortmap, "as-portmap", true, "put portmap-shim in the place of portmap")
	flags.BoolVar(&o.BinariesOnly, "binaries-only", false,
		"refresh what an earlier install put in place, and take no other name")
	flags.BoolVar(&o.Force, "force", false, "go on even where a network might stop working")
}

// HasFlags reports whether a flag that only an install can follow was typed.
func (o Options) HasFlags() bool {
	return o.flags.Changed("wrap") || o.flags.Changed("as-portmap") || o.BinariesOnly
}

// Validate checks options as they were typed, and trims the spaces around each name.
func (o Options) Validate() error {
	if o.BinariesOnly && o.flags.Changed("wrap") && !slices.Equal(o.Wrap, DefaultWrap) && len(o.Wrap) > 0 {
		return errors.New("--binaries-only takes no new name, so it cannot follow --wrap")
	}
	for i, typed := range o.Wrap {
		name := strings.TrimSpace(typed)
		isOurs := strings.HasPrefix(name, netconf.Shim) || strings.Contains(name, netconf.Wrapper)
		if name != filepath.Base(name) || name[0] == '.' || isOurs {
			return fmt.Errorf("--wrap takes the names of other plugins, such as bridge,firewall, and not %q", typed)
		}
		o.Wrap[i] = name
	}
	return nil
}

// names says which of our plugins belongs under each name.
type names map[string]string

func (o Options) names() names {
	wanted := names{}
	if o.AsPortmap && (!o.BinariesOnly || o.flags.Changed("as-portmap")) {
		wanted[netconf.Stock] = netconf.Shim
	}
	if !o.BinariesOnly {
		for _, name := range o.Wrap {
			wanted[name] = netconf.Wrapper
		}
	}
	return wanted
}
