package install

import (
	"path/filepath"
	"strings"
)

// IsDraft reports whether a file is one in which install prepares another's next version.
func IsDraft(path string) bool { return strings.HasSuffix(path, filepath.Ext(draftPath("file"))) }
