//go:build e2e

package dist_test

import (
	"debug/elf"
	"strings"
	"sync"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// makeDist tags a copy of the source, and builds it for the default architectures. The kubectl plugin is built
// for two platforms only, since each takes a minute. All copies share the checkout's nfpm.
func makeDist(name, tag, before string) error {
	_, err := outside("unset ARCHES; export KUBECTL_PLATFORMS='linux/amd64 windows/amd64'; " + before + "\ncopy_source " + scratch(name) + "; commit; git tag " + tag + `
		mkdir -p "$CHECKOUT/.tools"; ln -s "$CHECKOUT/.tools" .; make dist`)
	return err
}

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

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
	checked := mustOutside(t, "cd "+scratch("another/place/dist")+"; sha256sum --check "+scratch("release/dist/SHA256SUMS")+" | sed s/.*_//")
	files := strings.Fields(`chart.tgz image.tar kubectl-linux-amd64.tar.gz kubectl-windows-amd64.tar.gz
		amd64.deb amd64.rpm amd64.tar.gz arm64.deb arm64.rpm arm64.tar.gz`)
	if want := strings.Join(files, ": OK\n") + ": OK"; checked != want {
		t.Errorf("got:\n%s\nwant:\n%s", checked, want)
	}
}

func TestEachArchitectureHasItsOwnStaticBinariesAndAllTheFiles(t *testing.T) {
	for arch, machine := range machines {
		dir := t.TempDir()
		deb := artefact(t, arch+".deb")
		got := mustOutside(t, "cd "+dir+"; mkdir tar; tar -C tar --strip-components 1 -xf "+artefact(t, arch+".tar.gz")+"; dpkg-deb -x "+deb+` deb
			dpkg-deb --show --showformat '${Architecture} ${Version}\n' `+deb+`; find . -type f -size +0 ! -name 'portmap-shim-[b-z]*.8.gz' -printf '%P %m\n' | LC_ALL=C sort`)
		want := arch + ` 1.0.0
deb/usr/bin/iptables-shim 755
deb/usr/bin/portmap-shim 755
deb/usr/bin/portmap-shim-agent 755
deb/usr/lib/systemd/system/portmap-shim-agent.service 644
deb/usr/lib/systemd/system/portmap-shim-repair.service 644
deb/usr/lib/systemd/system/portmap-shim-repair.timer 644
deb/usr/share/bash-completion/completions/portmap-shim 644
deb/usr/share/doc/portmap-shim/copyright 644
deb/usr/share/fish/vendor_completions.d/portmap-shim.fish 644
deb/usr/share/man/man8/iptables-shim.8.gz 644
deb/usr/share/man/man8/portmap-shim-agent.8.gz 644
deb/usr/share/man/man8/portmap-shim.8.gz 644
deb/usr/share/portmap-shim/alerts.yaml 644
deb/usr/share/zsh/vendor-completions/_portmap-shim 644
tar/LICENSE 644
tar/alerts.yaml 644
tar/completions/portmap-shim.bash 644
tar/completions/portmap-shim.fish 644
tar/completions/portmap-shim.zsh 644
tar/iptables-shim 755
tar/man/iptables-shim.8.gz 644
tar/man/portmap-shim-agent.8.gz 644
tar/man/portmap-shim.8.gz 644
tar/portmap-shim 755
tar/portmap-shim-agent 755
tar/systemd/portmap-shim-agent.service 644
tar/systemd/portmap-shim-repair.service 644
tar/systemd/portmap-shim-repair.timer 644`
		if got != want {
			t.Errorf("got:\n%s\nwant:\n%s", got, want)
		}
		for _, folder := range []string{"/tar", "/deb/usr/bin"} {
			expectBinariesFor(t, machine, dir+folder)
		}
		starts := mustOutside(t, "cd "+dir+"; grep -ho '^ExecStart=[^ ]*' deb/usr/lib/systemd/system/* tar/systemd/* | cut -d= -f2 | xargs")
		if want := "/usr/bin/portmap-shim-agent /usr/bin/portmap-shim /usr/local/bin/portmap-shim-agent /usr/local/bin/portmap-shim"; starts != want {
			t.Errorf("the units run %s, want %s", starts, want)
		}
	}
}

func expectBinariesFor(t *testing.T, machine elf.Machine, folder string) {
	t.Helper()
	for _, name := range []string{"portmap-shim", "iptables-shim", "portmap-shim-agent"} {
		binary, err := elf.Open(folder + "/" + name)
		if err != nil {
			t.Fatal(err)
		}
		if binary.Machine != machine || binary.Section(".interp") != nil {
			t.Errorf("%s/%s is for %s and not for %s, or is not static", folder, name, binary.Machine, machine)
		}
		binary.Close()
	}
}

func TestImageHasEachArchitecturesOwnBinaries(t *testing.T) {
	image := "oci-archive:" + strings.Replace(artefact(t, "image.tar"), "linux_", "", 1) + ":v1.0.0"
	for arch, machine := range machines {
		dir := t.TempDir()
		// skopeo chooses the image as a runtime does, and checks every digest.
		config := mustOutside(t, "cd "+dir+"; "+skopeo+"--override-arch "+arch+" copy --quiet "+image+` dir:blobs
			tar -xf "$(ls -S blobs/* | head -n 1)"; `+skopeo+"inspect --config dir:blobs | tr -d ' \n'")
		for _, want := range []string{`"architecture":"` + arch + `"`, `"Entrypoint":["/portmap-shim"]`, `"Env":["PATH=/","PORTMAP_SHIM_HOST_ROOT=/host"]`} {
			if !strings.Contains(config, want) {
				t.Errorf("no %s in %s", want, config)
			}
		}
		expectBinariesFor(t, machine, dir)
	}
}

func TestPackedChartNamesTheReleasesImage(t *testing.T) {
	chart := strings.Replace(artefact(t, "chart.tgz"), "linux_", "", 1)
	if rendered := mustOutside(t, helm+"template portmap-shim "+chart); !strings.Contains(rendered, `"localhost/portmap-shim:v1.0.0"`) {
		t.Errorf("the chart gives:\n%s", rendered)
	}
}

func TestKubectlPluginIsBuiltForOtherSystemsToo(t *testing.T) {
	for platform, want := range map[string]string{
		"linux-amd64":   "LICENSE kubectl-portmap_shim GOARCH=amd64 GOOS=linux",
		"windows-amd64": "LICENSE kubectl-portmap_shim.exe GOARCH=amd64 GOOS=windows",
	} {
		archive := strings.TrimSuffix(artefact(t, ""), "linux_") + "kubectl-" + platform + ".tar.gz"
		got := mustOutside(t, "cd "+t.TempDir()+"; { tar -xvf "+archive+"; go version -m kubectl* | grep -oE 'GO(OS|ARCH)=.*'; } | xargs")
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
