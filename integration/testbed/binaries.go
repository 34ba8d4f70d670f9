package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
)

// Where a node finds the programs under test.
const (
	// ProductDir holds what `make build` made.
	ProductDir = "/run/testbed/bin"
	// PeerDir holds cnitool and the reference plugins.
	PeerDir = "/run/testbed/peers"
	// CheckoutDir is the root of the source tree.
	CheckoutDir = "/run/testbed/checkout"
	// ToolDir holds the machine's own iptables and nft, which no fault touches.
	ToolDir = "/run/testbed/tools"

	Shim         = ProductDir + "/portmap-shim"
	Wrapper      = ProductDir + "/iptables-shim"
	StockPortmap = PeerDir + "/portmap"
	Cnitool      = PeerDir + "/cnitool"
)

// Checkout returns the root of the source tree, as seen from outside a node.
var Checkout = sync.OnceValue(func() string {
	dir, _ := os.Getwd()
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
})

// PrebuiltVariable is set where the binaries are in place and
// there is no compiler, as in a virtual machine.
const PrebuiltVariable = "TESTBED_PREBUILT"

// build brings the binaries up to date, so that a plain `go test` never tests
// old ones. Packages are tested in parallel, hence the lock.
var build = sync.OnceValue(func() error {
	if os.Getenv(PrebuiltVariable) != "" {
		return nil
	}
	cmd := exec.Command("flock", ".", "make", "--silent", "build", "tools")
	cmd.Dir = Checkout()
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("make build tools: %w\n%s", err, out)
	}
	return nil
})
