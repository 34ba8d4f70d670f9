//go:build matrix

package matrix

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// architecture is a kind of machine, in the words of Debian and of qemu.
type architecture struct {
	debian string
	// kernel is the flavour in the name of the kernel's package.
	kernel  string
	qemu    string
	console string
}

// ownClock makes the guest's clock count instructions, so a loaded machine runs
// out no deadline, and waits cost nothing. With it, s390x programs crash now and then.
const ownClock = " -icount shift=1,sleep=off"

// architectures is keyed by GOARCH.
var architectures = map[string]architecture{
	"386":   {"i386", "686-pae", "qemu-system-i386 -cpu max" + ownClock, "ttyS0"},
	"amd64": {"amd64", "amd64", "qemu-system-x86_64" + ownClock, "ttyS0"},
	"arm64": {"arm64", "arm64", "qemu-system-aarch64 -machine virt -cpu cortex-a57" + ownClock, "ttyAMA0"},
	"s390x": {"s390x", "s390x", "qemu-system-s390x", "ttysclp0"},
}

// bootLimit ends a machine that hangs. The stories have shorter limits, on the guest's clock.
const bootLimit = time.Hour

// initScript is the guest's PID 1. The testbed covers /usr/sbin, so modprobe gets another home.
const initScript = `#!/bin/bash
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ln -s /proc/self/fd /dev/fd
ln -s kmod /usr/bin/modprobe
echo /usr/bin/modprobe >/proc/sys/kernel/modprobe
cd /checkout
bash run </dev/null 2>&1 | grep --line-buffered -v '^=== '
sleep 1 # for the console to drain
echo o >/proc/sysrq-trigger
sleep 60
`

// boot runs a staged checkout on the system's kernel, from memory and with no
// network device, and returns what the console showed.
func (d debian) boot(t *testing.T, checkout string) string {
	t.Helper()
	kernel, overlay, initrd := d.kernel(t), filepath.Dir(checkout), filepath.Join(t.TempDir(), "initrd")
	must(t, os.WriteFile(overlay+"/init", []byte(initScript), 0o755))
	sh(t, "/", `for dir in "${@:2}"; do (cd "$dir"; find . ! -name vmlinuz | cpio --quiet -o -H newc -R 0:0); done >"$1"`,
		initrd, d.userland(t), kernel, overlay)

	ctx, cancel := context.WithTimeout(t.Context(), bootLimit)
	defer cancel()
	words := append(strings.Fields(d.arch.qemu),
		"-accel", "tcg", "-m", "1024", "-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", kernel+"/vmlinuz", "-initrd", initrd,
		"-append", "console="+d.arch.console+" quiet panic=-1 portmap-shim.matrix "+savings)
	return judge(t, exec.CommandContext(ctx, words[0], words[1:]...))
}

// savings turn off what is costly under emulation and has no bearing on the stories.
// At random addresses, qemu would translate each process's code anew.
const savings = "norandmaps nokaslr init_on_alloc=0 mitigations=off cryptomgr.notests"
