//go:build e2e

package dist_test

import (
	"runtime"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestMainJobFromTheTarball(t *testing.T) {
	tarball := artefact(t, runtime.GOARCH+".tar.gz")
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("tar -C /opt -xf " + tarball)
		runsTheMainJob(n, "/opt/portmap-shim_1.0.0_linux_"+runtime.GOARCH, "v1.0.0")
	})
}

func TestMainJobFromTheUnpackedDeb(t *testing.T) {
	deb := artefact(t, runtime.GOARCH+".deb")
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("dpkg-deb -x " + deb + " /opt/deb")
		runsTheMainJob(n, "/opt/deb/usr/bin", "v1.0.0")
	})
}

// root is a small system for a package manager, which shares the node's CNI folders.
const root = "/var/lib/root"

// manager has the commands of a package manager that works on root.
type manager struct{ format, install, remove string }

var managers = []manager{
	{"deb", "dpkg --root " + root + " --log /dev/null --force-bad-path --install ", "dpkg --root " + root + " --log /dev/null --force-bad-path --purge portmap-shim"},
	{"rpm", "rpm --root " + root + " --dbpath /rpm --nodeps --upgrade ", "rpm --root " + root + " --dbpath /rpm --erase portmap-shim"},
}

// packaged is a node on which release 1.0.0's package has just been installed.
type packaged struct {
	testbed.Deployment
	manager
	// before is the Tree before that.
	before string
}

func withEachManager(t *testing.T, story func(packaged)) {
	t.Helper()
	for _, m := range managers {
		t.Run(m.format, func(t *testing.T) {
			file := artefact(t, runtime.GOARCH+"."+m.format)
			testbed.Run(t, func(n *testbed.Node) {
				p := packaged{Deployment: n.DeployStock(), manager: m}
				n.Sh(`mkdir -p /var/lib/cni ` + root + `; cd ` + root + `
					mkdir -p proc dev run opt/cni etc/cni/net.d var/lib/cni var/lib/dpkg
					cp --parents /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') .
					for dir in /proc /dev /run /opt/cni /var/lib/cni; do mount --rbind $dir .$dir; done
					mount --bind ` + testbed.DeployedConfDir + ` etc/cni/net.d`)
				p.before = p.Tree()
				n.Sh(m.install + file)
				story(p)
			})
		})
	}
}

func (p packaged) command(line string) {
	p.Sh("unshare --root " + root + " /usr/bin/portmap-shim " + line)
}

func TestPackageAloneTouchesNoConflistAndNoPlugin(t *testing.T) {
	withEachManager(t, func(p packaged) {
		p.ExpectTree("after the package came", p.before)
		p.Sh(p.remove)
		p.ExpectTree("after the package went", p.before)
	})
}

func TestRemovingThePackageGoesBackToStock(t *testing.T) {
	withEachManager(t, func(p packaged) {
		p.command("install")
		p.ForwardsThroughShim()
		p.Sh(p.remove)
		p.ExpectTree("after the package went", p.before)
	})
}

func TestRemovingThePackageLeavesWhatAPodNeeds(t *testing.T) {
	withEachManager(t, func(p packaged) {
		p.command("install")
		pod := p.Launch("a", 8080)
		p.Contains(p.Sh(p.remove+" 2>&1"), "still needed")
		testbed.Equal(p.Node, "conflist", p.Text(testbed.DeployedConflist), testbed.StockConflist)
		p.Client.Expect(testbed.TCP(8080), "a")

		p.Retire(pod, 8080)
		p.Sh(testbed.DeployedBinDir + "/portmap-shim uninstall --purge --conf-dir " + testbed.DeployedConfDir)
		p.ExpectTree("after the purge", p.before)
	})
}

func TestRemovingThePackageWhereStockIsGoneLeavesAWorkingNode(t *testing.T) {
	withEachManager(t, func(p packaged) {
		p.command("install")
		p.Sh("rm " + testbed.DeployedBinDir + "/portmap-shim.d/portmap")
		p.Contains(p.Sh(p.remove+" 2>&1"), "no original")
		p.ForwardsThroughShim()
	})
}

// packPlugins builds a distribution's package with a newer bridge and portmap, and prints its path.
var packPlugins = map[string]string{
	"deb": `mkdir files/DEBIAN
		printf 'Package: plugins\nVersion: 2\nArchitecture: all\nMaintainer: none\nDescription: plugins\n' >files/DEBIAN/control
		dpkg-deb -Znone --build files plugins.deb >&2; echo $PWD/plugins.deb`,
	"rpm": `printf 'Name: plugins\nVersion: 2\nRelease: 1\nLicense: none\nSummary: plugins\nAutoReqProv: no\n%%description\n%%files\n/opt/cni/bin/*\n' >spec
		rpmbuild -bb --quiet --buildroot $PWD/files --define "_topdir $PWD" --define "_dbpath $PWD/db" --define '_build_id_links none' \
			--define '_binary_payload w0.ufdio' spec >&2; echo $PWD/RPMS/*/*`,
}

func TestUpgradingThePackageOfPluginsDoesNotEndTheProtection(t *testing.T) {
	withEachManager(t, func(p packaged) {
		p.command("install --wrap bridge")
		plugins := p.Sh(`mkdir -p /run/pack/files/opt/cni/bin; cd /run/pack
			for name in bridge portmap ptp; do
				{ cat ` + testbed.PeerDir + `/$name; echo newer; } >$name; install $name files/opt/cni/bin
			done
			` + packPlugins[p.format])
		p.Sh(p.install + plugins)
		p.Sh(`cd ` + testbed.DeployedBinDir + `
			cmp bridge iptables-shim; cmp portmap portmap-shim; cmp ptp /run/pack/ptp
			cmp portmap-shim.d/bridge /run/pack/bridge; cmp portmap-shim.d/portmap /run/pack/portmap`)
		p.ForwardsThroughShim()
	})
}

func TestUpgradingThePackageUpgradesTheCopiesAndNoConflist(t *testing.T) {
	if artefact(t, ""); !testbed.Inside() {
		if err := makeDist("next", "v1.1.0", "export ARCHES="+runtime.GOARCH); err != nil {
			t.Fatal(err)
		}
	}
	withEachManager(t, func(p packaged) {
		p.Sh("mv " + testbed.DeployedBinDir + " /opt/cni/elsewhere")
		p.command("install --bin-dir /opt/cni/elsewhere")
		other, text := testbed.DeployedConfDir+"/20.conflist", strings.Replace(testbed.StockConflist, "pods", "other", 1)
		p.WriteFile(other, text, 0o644)

		p.Sh(p.install + scratch("next/dist/*."+p.format))
		p.Sh("mv /opt/cni/elsewhere " + testbed.DeployedBinDir)
		p.Contains(p.Sh(testbed.DeployedBinDir+"/portmap-shim version"), "v1.1.0")
		testbed.Equal(p.Node, "the other conflist", p.Text(other), text)
		p.ForwardsThroughShim()
	})
}
