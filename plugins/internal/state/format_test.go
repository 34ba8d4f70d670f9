package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// whole reads a frozen sample as this release's type, and writes it again.
// Whatever the type no longer has, or reads otherwise, is then missing.
func whole[T any](t *testing.T, sample string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(testbed.Checkout(), "integration/faults/testdata", sample))
	var file File[T]
	if err := errors.Join(err, json.Unmarshal(text, &file)); err != nil {
		t.Fatal(err)
	}
	again, err := json.Marshal(file)
	var frozen, kept any
	if err := errors.Join(err, json.Unmarshal(text, &frozen), json.Unmarshal(again, &kept)); err != nil {
		t.Fatal(err)
	}
	expectKept(t, sample, frozen, kept)
}

func expectKept(t *testing.T, path string, frozen, kept any) {
	t.Helper()
	if members, isObject := frozen.(map[string]any); isObject {
		keptMembers, _ := kept.(map[string]any)
		delete(members, "guarded") // it named a firewall rule that xfrm policies have replaced
		for name, member := range members {
			expectKept(t, path+"."+name, member, keptMembers[name])
		}
	} else if fmt.Sprint(frozen) != fmt.Sprint(kept) {
		t.Errorf("%s: %v was read as %v", path, frozen, kept)
	}
}

func TestEveryFieldOfFormat1IsStillRead(t *testing.T) {
	whole[Record](t, "record-1.json")
	whole[Pending[Teardown]](t, "pending-1.json")
}
