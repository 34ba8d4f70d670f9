package node

import (
	"errors"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

func TestTheChoiceFollowsFromTheFacts(t *testing.T) {
	failure := func(kind cause.Kind) error { return cause.New(kind, "it failed") }
	nft, legacy := xtables.Decision{Mode: xtables.NFT}, xtables.Decision{Mode: xtables.Legacy}
	broken, absent, denied := failure(cause.BinaryBroken), failure(cause.KernelUnsupported), failure(cause.PermissionDenied)
	type row struct {
		facts Facts
		// want is the store, with the cause that forced it; or the causes of the failure.
		want string
	}
	rows := []row{
		{Facts{Mode: nft}, "iptables-nft"},
		{Facts{Mode: legacy, Nftables: absent}, "iptables-legacy"},
		{Facts{Mode: legacy, Demand: hostport.EngineIptables}, "iptables-legacy"},
		{Facts{Demand: hostport.EngineNftables, Iptables: broken}, "nftables"},
		{Facts{Demand: hostport.EngineNftables, Nftables: absent}, "fails: kernel-unsupported"},
		{Facts{Demand: hostport.EngineIptables, Iptables: broken}, "fails: binary-broken"},
		{Facts{Iptables: broken, Nftables: absent}, "fails: binary-broken kernel-unsupported"},
		{Facts{Iptables: denied, Nftables: denied}, "fails: permission-denied"},
		{Facts{Mode: nft, Mappings: maxInIptables}, "iptables-nft"},
		{Facts{Mode: legacy, Mappings: maxInIptables + 1}, "nftables"},
		{Facts{Mappings: maxInIptables + 1, Demand: hostport.EngineIptables}, "fails: invalid-config"},
		{Facts{Mappings: maxInIptables + 1, Nftables: absent}, "fails: invalid-config kernel-unsupported"},
	}
	for _, kind := range []cause.Kind{cause.LockTimeout, cause.InvalidConfig, cause.Unknown} {
		rows = append(rows, row{Facts{Iptables: failure(kind)}, "fails: " + string(kind)})
	}
	for _, kind := range []cause.Kind{
		cause.BinaryMissing, cause.BinaryBroken, cause.ModeMismatch, cause.CommandTimeout,
		cause.KernelUnsupported, cause.TableIncompatible, cause.PermissionDenied,
	} {
		rows = append(rows, row{Facts{Iptables: failure(kind)}, "nftables " + string(kind)})
	}

	for _, r := range rows {
		choice, err := Choose(r.facts)
		got := string(choice.Store)
		if err != nil {
			got = "fails:"
		}
		for _, why := range logging.Causes(errors.Join(choice.Forced, err)) {
			got += " " + string(why.Kind)
		}
		if got != r.want || err == nil && choice.Reason == "" {
			t.Errorf("%+v: got %q for the reason %q, want %q", r.facts, got, choice.Reason, r.want)
		}
	}
}
