//go:build matrix

package matrix

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"testing"
)

// The sets of stories.
var (
	core  = suite{pkg: "core"}
	mixed = suite{pkg: "mixed"}
	// kernel comes last in a boot, because it ends by disabling the loading of modules.
	kernel = suite{pkg: "kernel"}
	// wholeKernel leaves out the missing modules, which do not depend on the architecture.
	wholeKernel = suite{pkg: "kernel", skip: "^TestWithout"}
)

func TestIptables(t *testing.T) {
	releases := map[string]debian{
		"1.8.7":  {bullseye, architectures[runtime.GOARCH]},
		"1.8.9":  {bookworm, architectures[runtime.GOARCH]},
		"1.8.11": {trixie, architectures[runtime.GOARCH]},
	}
	for _, version := range slices.Sorted(maps.Keys(releases)) {
		t.Run(version, func(t *testing.T) {
			host := releases[version].userland(t)
			checkout := stage(t, runtime.GOARCH, core, mixed)

			// The host's /usr is replaced whole, since each release needs its own C library.
			var script string
			for other, release := range releases {
				if other != version {
					script += fmt.Sprintf("mkdir -p images/%s; mount --bind %q images/%[1]s\n", other, release.userland(t)+"/usr")
				}
			}
			script += fmt.Sprintf("mount --bind %q /usr\n/usr/sbin/iptables --version | grep -F 'v%s '\nexec bash run", host+"/usr", version)

			words := []string{"--mount", "sh", "-ec", script}
			if os.Geteuid() != 0 {
				words = append([]string{"--map-root-user"}, words...)
			}
			cmd := exec.CommandContext(t.Context(), "unshare", words...)
			cmd.Dir = checkout
			judge(t, cmd)
		})
	}
}

func TestKernel(t *testing.T) {
	for _, row := range []struct {
		version string
		release release
	}{{"5.10", bullseye}, {"6.1", bookworm}, {"6.12", trixie}} {
		t.Run(row.version+"-amd64", func(t *testing.T) {
			said := debian{row.release, architectures["amd64"]}.boot(t, stage(t, "amd64", core, kernel))
			expectLine(t, said, "Linux "+row.version+".")
		})
	}
}

func TestArchitecture(t *testing.T) {
	for _, goarch := range []string{"arm64", "s390x", "386"} {
		t.Run(goarch, func(t *testing.T) {
			debian{bookworm, architectures[goarch]}.boot(t, stage(t, goarch, core, wholeKernel))
		})
	}
}

// A 64-bit kernel translates legacy's tables for a 32-bit reader.
func Test386BinariesOnAmd64(t *testing.T) {
	debian{bookworm, architectures["amd64"]}.boot(t, stage(t, "386", core))
}

func TestEveryTargetCompiles(t *testing.T) {
	for _, goarch := range []string{"386", "amd64", "arm", "arm64", "loong64", "mips64le", "ppc64le", "riscv64", "s390x"} {
		t.Run(goarch, func(t *testing.T) {
			compile(t, goarch, "scripts/build.sh", t.TempDir())
		})
	}
}
