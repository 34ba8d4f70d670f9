package state

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

const fill = "mount -t tmpfs -o size=64k,mode=755 none %[1]s; %s; cat /dev/zero >%[1]s/filler || true"

// openIndexed opens notes that are addresses.
func openIndexed(n *testbed.Node) Folder[string] {
	notes, _ := openNotes(n)
	return notes.IndexedBy(func(note string) []netip.Addr { return []netip.Addr{netip.MustParseAddr(note)} })
}

func containersAt(notes Folder[string], address string) string {
	var containers []string
	for _, file := range notes.At(netip.MustParseAddr(address)) {
		containers = append(containers, file.Container)
	}
	return strings.Join(containers, " ")
}

func TestTheIndexFollowsEveryChangeAndKeepsNothingOfAFileThatIsGone(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		notes := openIndexed(n)
		n.Must(notes.Put(web, "10.0.0.1"))
		n.Must(notes.Put(db, "10.0.0.1"))
		testbed.Equal(n, "at first", containersAt(notes, "10.0.0.1"), "db web")

		n.Sh(readOnly)
		n.Must(notes.Put(web, "fd00::1"))
		testbed.Equal(n, "the index is current", notes.indexIsCurrent(), true)
		testbed.Equal(n, "after a move", containersAt(notes, "10.0.0.1")+", "+containersAt(notes, "fd00::1"), "db, web")

		notes.Delete(web)
		notes.Delete(db)
		testbed.Equal(n, "what is left", n.Sh("ls "+RunDir+"/index-notes"), stampName+"\n")
	})
}

func TestFilesThatTheIndexNeverSawAreFound(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		notes := openIndexed(n)
		n.Must(notes.Put(db, "10.0.0.2"))
		n.Sh("sleep 0.02; cd " + testbed.DataDir + `/notes; sed 's/"db"/"web"/; s/0.2/0.1/' *db* >` + webFile)
		n.Must(notes.Put(db, "10.0.0.3"))
		testbed.Equal(n, "written by another program", containersAt(notes, "10.0.0.1"), "web")

		n.Sh("for index in " + RunDir + "/index-*; do rm -r $index; touch $index; done")
		testbed.Equal(n, "with no place for an index", containersAt(notes, "10.0.0.3"), "db")
	})
}

func TestALookUpReadsNoOtherFile(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		notes, read := openIndexed(n), map[string]bool{}
		for i := range 100 {
			n.Must(notes.Put(keyOf("pods", fmt.Sprint(i), "eth0", ""), fmt.Sprint("10.0.0.", i)))
		}
		counted := notes.IndexedBy(func(note string) []netip.Addr { read[note] = true; return notes.addresses(note) })
		testbed.Equal(n, "found", containersAt(counted, "10.0.0.7"), "7")
		testbed.Equal(n, "files read", len(read), 1)

		for tries := 0; len(read) < 100 && tries < 10000; tries++ {
			sample := notes.Sample(8)
			testbed.Equal(n, "the sample is small", len(sample) <= 9, true)
			for _, file := range sample {
				read[file.Value] = true
			}
		}
		testbed.Equal(n, "files that samples reach", len(read), 100)
	})
}

func TestAFileThatCannotBeWrittenDoesNotStayOutOfDate(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("mkdir " + RunDir + ";" + fmt.Sprintf(fill, RunDir, ":") + "; mount -t tmpfs -o size=64k none /var/lib")
		notes, _ := openNotes(n)
		cache, kept := keyOf("pods", "cache", "eth0", ""), keyOf("pods", "kept", "eth0", "")
		for _, key := range []Key{web, db, kept} {
			n.Must(notes.Put(key, "old"))
		}
		n.Sh("cat /dev/zero >/var/lib/filler || true")

		notes.PutOrKeep(kept, "new")
		notes.PutOrKeep(cache, "new")
		testbed.Equal(n, "a file to keep", notes.Get(kept).Value, "old")
		testbed.Equal(n, "a new one has its key", notes.Get(cache).Key, cache)
		n.Contains(fmt.Sprint(notes.Put(web, "new")), "no space left")
		testbed.Equal(n, "on a full disk", notes.Get(web), nil)

		n.Sh(readOnly)
		n.Contains(fmt.Sprint(notes.Put(db, "new")), "no space left")
		testbed.Equal(n, "on a read-only disk", notes.Get(db).Value, "")
	})
}

func TestAllDataFoldersAreOneAndAFileStaysInItsOwn(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		usual, _ := openNotes(n)
		n.Must(usual.Put(web, "first"))
		n.Sh("ln -s /opt/other /opt/alias")
		other := In[string](Open(mountns.Here(), "/opt/other", ReadWrite, usual.Dir.Log), "notes")
		Open(mountns.Here(), "/opt/alias", ReadWrite, usual.Dir.Log)
		n.Must(other.Put(db, "other"))
		n.Must(other.Put(web, "second"))

		usual, _ = openNotes(n)
		testbed.Equal(n, "the notes", contents(usual), "other second")
		testbed.Equal(n, "the first one's file", usual.Get(web).Path, webFile)
		usual.Delete(db)
		testbed.Equal(n, "the notes after a deletion", contents(other), "second")
	})
}
