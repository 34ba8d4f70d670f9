//go:build matrix

package matrix

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// release is the code name of a Debian release.
type release string

const (
	bullseye release = "bullseye"
	bookworm release = "bookworm"
	trixie   release = "trixie"
)

// debian is a system whose packages are unpacked into the user's cache, and never installed.
type debian struct {
	release release
	arch    architecture
}

// The packages' own scripts cannot run here, so this makes the links that they would.
const unpackUserland = `
apt-get install --download-only --no-install-recommends \
	bash dash coreutils grep sed util-linux mount kmod iproute2 iptables nftables conntrack
cd root
for dir in bin sbin lib lib64; do mkdir -p usr/$dir; ln -s usr/$dir .; done
for deb in ../archives/*.deb; do
	dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink --exclude=./usr/share --exclude=gconv --exclude=perl-base
done
for name in ip{,6}tables{,-save,-restore}; do ln -s xtables-nft-multi usr/sbin/$name; done
mkdir -p proc sys dev run tmp opt var/lib var/log etc/modprobe.d
ln -s /run var/run`

// Only the modules that a node's network can need are kept. Under emulation, most
// of a module's loading would go on its compression, its signature and its BTF
// type information, so the first is undone and the others are hidden.
const unpackKernel = `
apt-get download "$(apt-cache depends "$1" | sed -n 's/.*Depends: //p')"
dpkg-deb --extract ./*.deb all
mkdir -p root/usr/lib
mv all/boot/vmlinu* root/vmlinuz
mv "$(find all -type d -path '*/lib/modules')" root/usr/lib/
cd root/usr/lib/modules
find . -regextype posix-extended -name '*.ko*' \
	! -regex '.*/(net/(netfilter|ipv[46]|xfrm|bridge|sctp|802|llc)/.*|veth\..*|[^/]*(crc32c|hmac|md5|sha1)[^/]*)' -delete
find . -name '*.ko.xz' -exec unxz {} +
find . -name '*.ko' -exec env LC_ALL=C sed -i 's/\x00\.BTF\x00/\x00.off\x00/; s/~Module signature appended~$//' {} +
ln -s usr/lib ../../../lib
depmod --basedir ../../.. "$(ls)"
rm ../../../lib`

// userland returns the root folder of a system with a shell, iptables and nft.
func (d debian) userland(t *testing.T) string {
	t.Helper()
	return d.cached(t, "userland", unpackUserland)
}

// kernel returns a folder with vmlinuz and usr/lib/modules.
func (d debian) kernel(t *testing.T) string {
	t.Helper()
	return d.cached(t, "kernel", unpackKernel, "linux-image-"+d.arch.kernel)
}

// cached returns the folder "root" that a script fills, with apt set to the
// release. A changed script makes a new folder.
func (d debian) cached(t *testing.T, name, script string, arguments ...string) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	must(t, err)
	cache = filepath.Join(cache, "portmap-shim", "matrix")
	root := fmt.Sprintf("%s/%s-%s-%s-%.4x", cache, d.release, d.arch.debian, name, sha256.Sum256(fmt.Append(nil, script, arguments)))
	if _, err := os.Stat(root); err == nil {
		return root
	}

	t.Log("fetching", root)
	must(t, os.MkdirAll(cache, 0o755))
	work, err := os.MkdirTemp(cache, "fetching")
	must(t, err)
	defer os.RemoveAll(work)
	must(t, os.WriteFile(work+"/sources.list", fmt.Appendf(nil, "deb [signed-by=%s] %s %s main\n", keyring, mirror(t), d.release), 0o644))
	must(t, os.WriteFile(work+"/apt.conf", []byte(strings.NewReplacer("WORK", work, "ARCH", d.arch.debian).Replace(aptConf)), 0o644))
	sh(t, work, privateApt+script, arguments...)
	must(t, os.Rename(work+"/root", root))
	return root
}

const keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

// aptConf keeps the machine's proxy settings, but none of its state or hooks.
const aptConf = `
Dir::Etc::SourceList "WORK/sources.list";
Dir::Etc::SourceParts "WORK/none";
Dir::State::Lists "WORK/lists";
Dir::State::Status "/dev/null";
Dir::Cache "WORK";
APT::Architecture "ARCH";
APT::Sandbox::User "root";
Acquire::Retries "3";
Debug::NoLocking "true";
#clear APT::Architectures;
#clear APT::Update;
#clear Acquire::IndexTargets::deb::DEP-11;
`

const privateApt = `
conf=$PWD/apt.conf
apt-get() { command apt-get -qq -c "$conf" "$@"; }
apt-cache() { command apt-cache -c "$conf" "$@"; }
mkdir -p none root {lists,archives}/partial
apt-get update --error-on=any`

var debianSource = regexp.MustCompile(`(?m)^(\S+) (bullseye|bookworm|trixie|forky|stable|testing|sid) main$`)

// mirror returns the address from which this machine gets Debian's packages.
func mirror(t *testing.T) string {
	t.Helper()
	sources := run(t, "/", "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)")
	found := debianSource.FindStringSubmatch(sources)
	if found == nil {
		t.Fatalf("the matrix needs a Debian mirror among apt's sources, which are:\n%s", sources)
	}
	return found[1]
}
