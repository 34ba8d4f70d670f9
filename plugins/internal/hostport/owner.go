package hostport

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"
)

// RuleID is a name as a rule holds it: the name itself, or "#" and the start of
// its digest where the name does not fit. It is empty if the rule does not say.
type RuleID string

// digestBytes is the length of a digest that stands in for a long name.
const digestBytes = 16

// Digest returns the RuleID that has the first bytes of a name's SHA-256. The
// first bit is always set, so that four bytes make a tag for nftables.
func Digest(name string, bytes int) RuleID {
	sum := sha256.Sum256([]byte(name))
	sum[0] |= 0x80
	return RuleID(fmt.Sprintf("#%x", sum[:bytes]))
}

// RuleIDOf returns the name if it is short and plain, and else its digest.
func RuleIDOf(name string, longest int) RuleID {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
	if len(name) > longest || strings.Trim(name, plain) != "" {
		return Digest(name, digestBytes)
	}
	return RuleID(name)
}

// IsDigest reports whether the name cannot be read from the RuleID.
func (r RuleID) IsDigest() bool { return strings.HasPrefix(string(r), "#") && len(r) > 8 }

// Names reports whether the RuleID stands for the name.
func (r RuleID) Names(name string) bool {
	return r != "" && (string(r) == name || r.IsDigest() && strings.HasPrefix(string(Digest(name, sha256.Size)), string(r)))
}

func (r RuleID) allows(name string) bool { return r == "" || r.Names(name) }

// Owner is what rules say about whose they are.
type Owner struct {
	Network, Container, Interface RuleID
	// Hash is ChainHash, for a chain whose rules do not name the container.
	Hash string
}

// ChainHash is the part of an iptables chain's name that stock portmap and the
// other reference plugins derive from the network and the container.
func ChainHash(id ID) string {
	return utils.MustFormatHashWithPrefix(utils.MaxHashLen, "", id.Network+id.Container)
}

// MayBe reports whether the rules name the container, and no other network or interface.
func (o Owner) MayBe(id ID) bool {
	named := o.Container.Names(id.Container) || o.Container == "" && o.Hash != "" && strings.HasPrefix(ChainHash(id), o.Hash)
	return named && o.Network.allows(id.Network) && (id.Interface == "" || o.Interface.allows(id.Interface))
}

// ID has as much as the rules say.
func (o Owner) ID() ID {
	return ID{Network: string(o.Network), Container: string(o.Container), Interface: string(o.Interface)}
}

// IsContainerOf reports whether the rules are those of the attachment's container, on any network.
func (o Owner) IsContainerOf(id ID) bool {
	return o.Container.Names(id.Container) || o.MayBe(ID{Network: id.Network, Container: id.Container})
}

func (o Owner) String() string {
	if o.Container == "" {
		return "the container with chain hash " + o.Hash
	}
	return fmt.Sprintf("container %q", o.Container)
}
