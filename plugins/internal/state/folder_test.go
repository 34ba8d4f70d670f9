package state

import (
	"os"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

var web, db = keyOf("pods", "web", "eth0", ""), keyOf("pods", "db", "eth0", "")

const (
	webFile  = testbed.DataDir + "/notes/pods,web,eth0.json"
	readOnly = "mount -o remount,bind,ro /var/lib"
)

// open returns the node's dir, and what that warns of.
func open(n *testbed.Node, access Access) (*Dir, *strings.Builder) {
	var stderr strings.Builder
	dir := Open(mountns.Here(), testbed.DataDir, access, logging.New(&stderr))
	n.Cleanup(dir.Close)
	return dir, &stderr
}

func openNotes(n *testbed.Node) (Folder[string], *strings.Builder) {
	dir, warnings := open(n, ReadWrite)
	return In[string](dir, "notes"), warnings
}

func contents(notes Folder[string]) string {
	var values []string
	for _, file := range notes.List(nil) {
		values = append(values, file.Value)
	}
	return strings.Join(values, " ")
}

func TestFilesAreKeptForRootAloneUnderKeysOfAnyLength(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		notes, warnings := openNotes(n)
		for size := longestKey - 20; size < longestKey+20; size++ {
			key := keyOf("pods", strings.Repeat("c", size), "eth0", "")
			n.Must(notes.Put(key, "long"))
			testbed.Equal(n, "files found with no interface", len(notes.Overlapping(Key{Network: key.Network, Container: key.Container})), 1)
			notes.Delete(key)
		}
		n.Must(notes.Put(web, "old"))
		n.Must(notes.Put(web, "new"))

		testbed.Equal(n, "contents", contents(notes), "new")
		testbed.Equal(n, "modes", n.Sh("stat -c %a "+testbed.DataDir+" "+RunDir+" "+webFile), "700\n700\n600\n")
		testbed.Equal(n, "warnings", warnings.String(), "")
	})
}

func TestChangesGoToRunWhileTheDataFolderIsReadOnly(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		notes, warnings := openNotes(n)
		n.Must(notes.Put(web, "old"))
		n.Must(notes.Put(db, "deleted"))
		n.Sh(readOnly)

		n.Must(notes.Put(web, "new"))
		n.Must(notes.Put(web, "newer"))
		notes.Delete(db)
		testbed.Equal(n, "contents", contents(notes), "newer")
		testbed.Equal(n, "warnings", strings.Count(warnings.String(), "cannot write to "+testbed.DataDir), 1)
		testbed.Equal(n, "what a call with another data folder sees", contents(In[string](Open(mountns.Here(), "/opt/other", ReadOnly, notes.Dir.Log), "notes")), "newer")

		n.Sh("mount -o remount,bind,rw /var/lib")
		n.Must(notes.Put(web, "newest"))
		notes.Delete(db)
		testbed.Equal(n, "contents", contents(notes), "newest")
		testbed.Equal(n, "files", n.Sh("find "+testbed.DataDir+" "+RunDir+"/spill -type f"), webFile+"\n")
	})
}

func TestAnUnreadableFileKeepsItsKeyAndOnlyANewerOneIsSpared(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		notes, _ := openNotes(n)
		const named = `"network":"pods","container":"web","interface":"eth0"`
		for text, want := range map[string]cause.Kind{
			``:                                      cause.StaleState,
			`{"format":1,` + named:                  cause.StaleState,
			`{"format":1,` + named + `,"value":7}`:  cause.StaleState,
			`{` + named + `,"value":"x"}`:           cause.StaleState,
			`{"format":1,"value":"another key's"}`:  cause.StaleState,
			`{"format":2,` + named + `,"value":7}`:  cause.VersionSkew,
			`{"format":10,"network":{"shape":"x"}}`: cause.VersionSkew,
			"{\r\n\t\"format\": 2\r\n}":             cause.VersionSkew,
		} {
			n.WriteFile(webFile, text, 0o600)
			file := notes.Get(web)
			if !cause.Is(file.Err, want) || file.Key != web || file.Value != "" || file.Usable() != (want == cause.StaleState) {
				n.Errorf("%s reads as %+v", text, file)
			}

			testbed.Equal(n, "written", notes.Put(web, "ours") == nil, want == cause.StaleState)
			notes.Delete(web)
			left, _ := os.ReadFile(webFile)
			testbed.Equal(n, "what is left", string(left), map[cause.Kind]string{cause.VersionSkew: text}[want])
		}
	})
}

func TestTheDraftOfAKilledWriterIsClearedButNotOneInUse(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		notes, _ := openNotes(n)
		n.WriteFile(webFile+draftSuffix, "{", 0o600)
		release := hold(n, writeLock(fileName(web)))
		testbed.Equal(n, "contents", contents(notes), "")
		n.Contains(n.Sh("ls "+testbed.DataDir+"/notes"), draftSuffix)

		release()
		testbed.Equal(n, "contents", contents(notes), "")
		testbed.Equal(n, "files", n.Sh("ls "+testbed.DataDir+"/notes"), "")
	})
}

func TestAReadOnlyStoreLeavesNoTrace(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		dir, _ := open(n, ReadOnly)
		testbed.Equal(n, "contents", contents(In[string](dir, "notes")), "")
		testbed.Equal(n, "busy", dir.Busy(NodeLock), false)
		testbed.Equal(n, "folders", n.Sh("find /run /var/lib -maxdepth 2 -name portmap-shim"), "")
	})
}
