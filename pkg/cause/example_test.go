package cause_test

import (
	"fmt"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

func Example() {
	err := fmt.Errorf("adding a rule: %w", cause.New(cause.BinaryBroken, "iptables cannot run").
		WithEvidence(cause.Evidence{Path: "/usr/sbin/iptables", ExitStatus: 127, Stderr: "libxtables.so.12: file too short\n"}))

	fmt.Println(cause.Is(err, cause.BinaryMissing, cause.BinaryBroken))
	fmt.Println(cause.Of(err))
	// Output:
	// true
	// binary-broken: iptables cannot run (/usr/sbin/iptables, exit status 127, stderr "libxtables.so.12: file too short"); reinstall that program and its libraries
}
