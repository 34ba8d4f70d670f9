package install_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestEditKeepsModeOwnerAttributesAndLinks(t *testing.T) {
	run(t, func(n node) {
		for _, name := range []string{"target", "twin", "mounted"} {
			n.WriteFile("/opt/cni/"+name, named(name, stock), 0o444)
		}
		n.Sh(`cd ` + confDir + `; chmod 2640 10-pods.conflist
			[ "$(wc -l </proc/self/uid_map) $(awk '{print $3}' /proc/self/uid_map)" = "1 1" ] || chown 12:34 10-pods.conflist
			ln -s ../target 20.conflist; ln -s 20.conflist 21.conflist; ln ../twin 30.conflist
			touch 40.conflist; mount --bind ../mounted 40.conflist`)
		// An ACL that lets user 0 read: version 2, then tag, permissions and ID of each entry.
		const name, acl = "system.posix_acl_access", "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\x00\x00\x00\x00" +
			"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
		n.Must(unix.Setxattr(conflist, name, []byte(acl), 0))
		const facts = `cd /opt/cni; stat -c '%N %a %u:%g %h' net.d/* target twin mounted`
		before, tree := n.Sh(facts), n.Tree()

		testbed.Equal(n.Node, "edits", strings.Count(n.must("install"), "edited"), 4)
		testbed.Equal(n.Node, "files", n.Sh(facts), before)
		for _, name := range []string{"target", "twin", "mounted"} {
			n.holds("/opt/cni/"+name, named(name, switched))
		}
		kept := make([]byte, len(acl))
		_, err := unix.Getxattr(conflist, name, kept)
		n.Must(err)
		testbed.Equal(n.Node, "ACL", string(kept), acl)

		n.must("uninstall --purge")
		testbed.Equal(n.Node, "files", n.Sh(facts), before)
		n.ExpectTree("after the purge", tree)
	})
}

func TestInstallEditsEveryFileThatARuntimeLoadsAndNoOther(t *testing.T) {
	run(t, func(n node) {
		const single = `{"cniVersion": "1.0.0", "name": "one", "type": "portmap", "capabilities": {"portMappings": true}}`
		n.WriteFile(conflist, strings.Replace(stock, ",\n"+`    {"type": "portmap", "capabilities": {"portMappings": true}}`, "", 1), 0o644)
		n.WriteFile(confDir+"/20.conflist", strings.Replace(named("inline", stock), "{", `{"loadOnlyInlinedPlugins": true,`, 1), 0o644)
		loaded := []string{"/a.conf", "/b.json", "/pods/ports.conf"}
		ignored := []string{"/c.conf.bak", "/pods/ports.json", "/inline/ports.conf", "/elsewhere/ports.conf"}
		for _, name := range append(loaded, ignored...) {
			n.WriteFile(confDir+name, single, 0o644)
		}
		before := n.Tree()

		n.must("install")
		for _, name := range loaded {
			n.holds(confDir+name, retyped(single))
		}
		for _, name := range ignored {
			n.holds(confDir+name, single)
		}
		n.ForwardsThroughShim()
		n.must("uninstall --purge")
		n.ExpectTree("after the purge", before)
	})
}

func TestWrappedSinglePluginFileStillLoads(t *testing.T) {
	run(t, func(n node) {
		n.Must(os.Remove(conflist))
		n.WriteFile(confDir+"/pods.conf", `{"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}}`, 0o644)
		n.must("install --wrap ptp")
		n.Launch("a", 0)
		n.Self.Expect(testbed.TCP(80).At("10.99.0.2"), "a")
		n.Contains(n.Log(), `"delegate":"ptp"`)
	})
}

func TestFileThatCannotBeParsedIsNamedAndTheRestAreDone(t *testing.T) {
	run(t, func(n node) {
		broken := strings.Replace(stock, `"pods",`, `"pods"`, 1)
		n.WriteFile(confDir+"/01.conflist", broken, 0o644)
		n.WriteFile(confDir+"/02.conflist", "\ufeff"+stock, 0o644)
		n.WriteFile(confDir+"/03.conf", "", 0o644)
		n.Sh("ln -s nowhere " + confDir + "/04.conf")

		n.fails(1, "install --wrap flannel", "nothing was changed", "01.conflist cannot be read (line 4, column 3")
		n.fails(1, "install", "01.conflist: line 4, column 3", "02.conflist: line 1, column 1: it starts with a byte order mark", "03.conf: line 1", "04.conf: no such file")
		n.holds(confDir+"/01.conflist", broken)
		n.holds(conflist, switched)

		// They have none of our plugins, so they are no concern of a rollback.
		n.must("uninstall --purge")
	})
}

// containerd reloads on a write, a removal or a rename in its folder, and on nothing else.
func TestWatcherOfTheFolderHearsOfAnEditBehindALink(t *testing.T) {
	run(t, func(n node) {
		n.Sh(`mv ` + conflist + ` /opt/cni/source; ln -s ../source ` + conflist)
		watcher, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		n.Must(err)
		_, err = unix.InotifyAddWatch(watcher, confDir, unix.IN_DELETE)
		n.Must(err)

		n.must("install")
		events := os.NewFile(uintptr(watcher), "inotify")
		n.Must(events.SetDeadline(time.Now().Add(10 * time.Second)))
		_, err = events.Read(make([]byte, 4096))
		n.Must(err)
	})
}
