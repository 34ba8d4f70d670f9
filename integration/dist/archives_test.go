//go:build e2e

package dist_test

import (
	"debug/elf"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// makeDist tags a copy of the source, and builds it. All copies share the checkout's nfpm.
func makeDist(name, tag, before string) error {
	_, err := outside(before + "\ncopy_source " + scratch(name) + "; commit; git tag " + tag + `
		mkdir -p "$CHECKOUT/.tools"; ln -s "$CHECKOUT/.tools" .; make dist`)
	return err
}

var released = sync.OnceValue(func() error { return makeDist("release", "v1.0.0", "") })

// artefact returns the path of one of release 1.0.0's files, given the end of its name.
func artefact(t *testing.T, ending string) string {
	t.Helper()
	if !testbed.Inside() {
		if err := released(); err != nil {
			t.Fatal(err)
		}
	}
	return scratch("release/dist/portmap-shim_1.0.0_linux_" + ending)
}

func TestTwoBuildsOfACommitAreTheSame(t *testing.T) {
	artefact(t, "")
	if err := makeDist("another/place", "v1.0.0", "umask 077; export TZ=Asia/Tokyo"); err != nil {
		t.Fatal(err)
	}
	checked := mustOutside(t, "cd "+scratch("another/place/dist")+"; sha256sum --check "+scratch("release/dist/SHA256SUMS")+" | sed s/.*linux_//")
	if want := "amd64.deb: OK\namd64.rpm: OK\namd64.tar.gz: OK\narm64.deb: OK\narm64.rpm: OK\narm64.tar.gz: OK"; checked != want {
		t.Errorf("got:\n%s\nwant:\n%s", checked, want)
	}
}

func TestEachArchitectureHasItsOwnStaticBinariesAndAllTheFiles(t *testing.T) {
	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		dir := t.TempDir()
		deb := artefact(t, arch+".deb")
		got := mustOutside(t, "cd "+dir+"; mkdir tar; tar -C tar --strip-components 1 -xf "+artefact(t, arch+".tar.gz")+"; dpkg-deb -x "+deb+` deb
			dpkg-deb --show --showformat '${Architecture} ${Version}\n' `+deb+`; find . -type f -size +0 -printf '%P %m\n' | LC_ALL=C sort`)
		want := arch + ` 1.0.0
deb/usr/bin/iptables-shim 755
deb/usr/bin/portmap-shim 755
deb/usr/lib/systemd/system/portmap-shim-repair.service 644
deb/usr/lib/systemd/system/portmap-shim-repair.timer 644
deb/usr/share/bash-completion/completions/portmap-shim 644
deb/usr/share/doc/portmap-shim/copyright 644
deb/usr/share/fish/vendor_completions.d/portmap-shim.fish 644
deb/usr/share/zsh/vendor-completions/_portmap-shim 644
tar/LICENSE 644
tar/completions/portmap-shim.bash 644
tar/completions/portmap-shim.fish 644
tar/completions/portmap-shim.zsh 644
tar/iptables-shim 755
tar/portmap-shim 755
tar/systemd/portmap-shim-repair.service 644
tar/systemd/portmap-shim-repair.timer 644`
		if got != want {
			t.Errorf("got:\n%s\nwant:\n%s", got, want)
		}
		for _, name := range []string{"tar/portmap-shim", "tar/iptables-shim", "deb/usr/bin/portmap-shim", "deb/usr/bin/iptables-shim"} {
			binary, err := elf.Open(dir + "/" + name)
			if err != nil {
				t.Fatal(err)
			}
			if binary.Machine != machine || binary.Section(".interp") != nil {
				t.Errorf("%s for %s is for %s, or is not static", name, arch, binary.Machine)
			}
			binary.Close()
		}
		unit, _ := os.ReadFile(dir + "/deb/usr/lib/systemd/system/portmap-shim-repair.service")
		if !strings.Contains(string(unit), "ExecStart=/usr/bin/portmap-shim repair") {
			t.Errorf("the package's unit does not run the package's binary:\n%s", unit)
		}
	}
}
