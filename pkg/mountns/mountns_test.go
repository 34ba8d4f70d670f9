package mountns_test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

const secret = "/opt/inside/secret"

// container starts a process with mount and network namespaces of its own, in which alone the secret exists.
func container(n *Node) mountns.Namespace {
	process := n.Spawn([]string{"unshare", "--mount", "--net", "sh", "-ec", "mount -t tmpfs none /opt; mkdir /opt/inside; echo hush >" + secret + "; touch /run/ready; sleep 600"})
	n.Sh("until [ -e /run/ready ]; do sleep 0.01; done")
	return mountns.OfProcess(process.PID())
}

func seesSecret() error {
	_, err := os.Stat(secret)
	return err
}

func TestFilesAndProgramsAreThoseOfThePlaceAndTheNetworkIsOurs(t *testing.T) {
	Run(t, func(n *Node) {
		var file *os.File
		var printed []byte
		place := container(n)
		n.Must(place.Do(func() (err error) {
			if file, err = os.Open(secret); err == nil {
				printed, err = exec.Command("sh", "-c", "cat "+secret+" /proc/net/dev").Output()
			}
			return err
		}))

		n.Contains(string(printed), "hush", "br0")
		text, err := io.ReadAll(file)
		n.Must(err)
		Equal(n, "the file, read outside", string(text), "hush\n")
		Equal(n, "the file, by Dir", n.Sh("cat "+place.Dir()+secret), "hush\n")
	})
}

func TestNoOtherGoroutineIsEverInThePlace(t *testing.T) {
	Run(t, func(n *Node) {
		place := container(n)
		var group sync.WaitGroup
		for range 200 {
			group.Go(func() {
				Equal(n, "inside", place.Do(seesSecret), nil)
				Equal(n, "absent outside", os.IsNotExist(seesSecret()), true)
			})
		}
		group.Wait()
		Equal(n, "the host, as /proc/self shows it", mountns.Host(), mountns.Here())
	})
}

func TestUnderARootAbsoluteLinksStayInside(t *testing.T) {
	Run(t, func(n *Node) {
		n.Sh("mkdir -p /opt/root/opt; echo inner >/opt/root/opt/file; echo outer >/opt/file; ln -s /opt/file /opt/root/link")
		var text []byte
		n.Must(mountns.Root("/opt/root").Do(func() (err error) {
			text, err = os.ReadFile("link")
			return err
		}))
		Equal(n, "the file", string(text), "inner\n")
	})
}

func TestAPlaceThatCannotBeEnteredIsNamedAndRunsNothing(t *testing.T) {
	Run(t, func(n *Node) {
		enter := func(place mountns.Namespace) string {
			return fmt.Sprint(place.Do(func() error { n.Error("it ran"); return nil }))
		}
		n.Contains(enter(mountns.Root("/absent")), "entering root /absent", "no such file")
		n.Contains(enter(mountns.OfProcess(99999)), "entering PID 99999", "no such file")
	})
}

func TestAPanicReachesTheCaller(t *testing.T) {
	Run(t, func(n *Node) {
		defer func() { Equal(n, "recovered", recover(), "bug") }()
		n.Must(mountns.Root("/opt").Do(func() error { panic("bug") }))
	})
}
