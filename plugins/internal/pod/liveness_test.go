package pod

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// pod returns the path of a namespace. A link to this process's own needs no privilege.
func pod(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "pod")
	must(t, os.Symlink("/proc/self/ns/net", path))
	return path
}

func TestPodIsDeadOnlyOnProof(t *testing.T) {
	type change func(*testing.T, *Identity)
	var (
		removed       change = func(t *testing.T, s *Identity) { must(t, os.Remove(s.Netns)) }
		folderRemoved change = func(t *testing.T, s *Identity) { must(t, os.RemoveAll(filepath.Dir(s.Netns))) }
		plainFile     change = func(t *testing.T, s *Identity) { must(t, os.WriteFile(s.Netns, nil, 0o600)) }
		loop          change = func(t *testing.T, s *Identity) { must(t, os.Symlink(s.Netns, s.Netns)) }
		otherPod      change = func(_ *testing.T, s *Identity) { s.NetnsInode++ }
		addElsewhere  change = func(_ *testing.T, s *Identity) { s.MountNamespace = 1 }
		otherDisk     change = func(_ *testing.T, s *Identity) { s.Folder.Device++ }
		rebooted      change = func(_ *testing.T, s *Identity) { s.Boot = "earlier" }
		restarted     change = func(_ *testing.T, s *Identity) { s.Cookie++ }
		bootUnknown   change = func(_ *testing.T, s *Identity) { s.Boot = "" }
		linkGone      change = func(_ *testing.T, s *Identity) { s.Links = []string{"no-such-link"} }
		neverSeen     change = func(_ *testing.T, s *Identity) { s.NetnsInode = 0 }
	)
	for _, c := range []struct {
		name    string
		changes []change
		want    Life
		reason  string
	}{
		{"nothing changed", nil, Alive, "exists"},
		{"the boot is not known", []change{bootUnknown}, Alive, "exists"},
		{"ADD ran in another mount namespace", []change{addElsewhere}, Alive, "exists"},
		{"the node rebooted", []change{rebooted}, Dead, "earlier boot"},
		{"the node is a container, and was started anew", []change{restarted}, Dead, "earlier boot"},
		{"the path is gone", []change{removed}, Dead, "is gone"},
		{"its folder is gone", []change{folderRemoved}, Dead, "is gone"},
		{"the path is unmounted", []change{removed, plainFile}, Dead, "is gone"},
		{"the path is another pod's", []change{otherPod}, Dead, "is gone"},
		{"the path is gone from a folder shared with ADD", []change{addElsewhere, removed}, Dead, "is gone"},
		{"ADD's mount may not reach here", []change{addElsewhere, removed, plainFile}, Unknown, "cannot be seen"},
		{"ADD's folder is not here", []change{addElsewhere, folderRemoved}, Unknown, "cannot be seen"},
		{"another file system covers the folder", []change{otherDisk, removed}, Unknown, "cannot be seen"},
		{"the path cannot be followed", []change{removed, loop}, Unknown, "cannot be seen"},
		{"its interface is gone", []change{linkGone}, Unknown, "no-such-link"},
		{"ADD saw no namespace", []change{neverSeen, removed}, Unknown, "no namespace"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := Sandbox{pod(t), []string{"lo"}}.Identify(nil)
			for _, change := range c.changes {
				change(t, &s)
			}
			if got := s.Liveness(mountns.Here()); got.Life != c.want || !strings.Contains(got.Reason, c.reason) {
				t.Errorf("got %+v, want %d and %q", got, c.want, c.reason)
			}
		})
	}
}

func TestObserveResolvesTheFolderAndKeepsTheLinksThatExist(t *testing.T) {
	path, alias := pod(t), filepath.Join(t.TempDir(), "run")
	must(t, os.Symlink(filepath.Dir(path), alias))
	s := Sandbox{filepath.Join(alias, "pod"), []string{"no-such-link", "lo"}}.Identify(nil)
	must(t, os.Remove(alias))
	if got := s.Liveness(mountns.Here()); got.Life != Alive || !slices.Equal(s.Links, []string{"lo"}) {
		t.Errorf("%+v is judged %+v", s, got)
	}
}

func TestPathThatWasNoNamespaceProvesNothing(t *testing.T) {
	for _, path := range []string{"", "relative", t.TempDir(), filepath.Join(t.TempDir(), "absent")} {
		if got := (Sandbox{Netns: path}).Identify(nil).Liveness(mountns.Here()); got.Life != Unknown {
			t.Errorf("%q: got %+v", path, got)
		}
	}
}
