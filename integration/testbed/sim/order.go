package sim

import (
	"net/netip"

	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// Age is the turn in which a container became the newest: that of its first ADD, or of
// its last repeated one. Joining another network does not change it. Calls that run at
// once have the same turn. It is a range, because a killed call may or may not have counted.
type Age struct{ Earliest, Latest int }

// At returns an age that is known exactly.
func At(turn int) Age { return Age{turn, turn} }

// Claim is an attachment's right to its ports.
type Claim struct {
	Attachment
	Age Age
	// Joined is the turn in which the attachment was plugged in.
	Joined int
}

// Outranks reports whether the claim is sure to go before another, in the family of an address.
// The newer container goes first. Within a container the latest network that has a default
// route does, and then the earliest.
func (c Claim) Outranks(other Claim, family netip.Addr) bool {
	isDefault := c.Link.Reach(family) == wire.DefaultRoute
	otherIsDefault := other.Link.Reach(family) == wire.DefaultRoute
	switch {
	case c.Container != other.Container:
		return c.Age.Earliest > other.Age.Latest
	case isDefault != otherIsDefault:
		return isDefault
	case isDefault:
		return c.Joined > other.Joined
	}
	return c.Joined < other.Joined
}
