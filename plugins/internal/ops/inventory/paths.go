package inventory

import (
	"fmt"
	"os"
	"path/filepath"
)

// ResolvePaths makes the paths absolute, since they are opened under other roots too.
func (o *Options) ResolvePaths() (err error) {
	paths := []*string{&o.ConfDir, &o.DataDir, &o.HostRoot}
	for i := range o.BinDirs {
		paths = append(paths, &o.BinDirs[i])
	}
	for _, path := range paths {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	if info, absent := os.Stat(o.HostRoot); o.HostRoot != "" && (absent != nil || !info.IsDir()) {
		return fmt.Errorf("--host-root %q is not a folder", o.HostRoot)
	}
	return err
}
