package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestEachCommandHasAPageWithItsFlags(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("SOURCE_DATE_EPOCH", "1000000000")
	if err := write(dir); err != nil {
		t.Fatal(err)
	}
	for page, part := range map[string]string{
		"portmap-shim": `"Sep 2001"`, "portmap-shim-install": "--as-portmap", "portmap-shim-doctor": "--bin-dir", "iptables-shim": `"delegate"`,
	} {
		if text, err := os.ReadFile(filepath.Join(dir, page+".8")); !strings.Contains(string(text), part) {
			t.Errorf("%s lacks %s (%v):\n%s", page, part, err, text)
		}
	}
}
