package mountns_test

import (
	"fmt"
	"os"
	"os/exec"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

// Code that takes a Namespace works alike here, on the host and under a root.
// Only the first of those needs no privilege.
func Example() {
	hasEtc := func(place mountns.Namespace) bool {
		return place.Do(func() error {
			_, err := os.Stat("/etc")
			return err
		}) == nil
	}
	for _, place := range []mountns.Namespace{mountns.Here(), mountns.Root("/absent")} {
		fmt.Printf("%s: %t\n", place, hasEtc(place))
	}
	// Output:
	// here: true
	// root /absent: false
}

// From a container that may enter PID 1's mount namespace, this runs the host's
// program. Anywhere else it runs this process's own.
func ExampleHost() {
	var printed []byte
	err := mountns.Host().Do(func() (err error) {
		printed, err = exec.Command("cat", "/etc/os-release").Output()
		return err
	})
	fmt.Println(string(printed), err)
}
