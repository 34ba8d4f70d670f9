package state

import (
	"cmp"
	"net/netip"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

// The index lets a call find the files for its pod's address without reading every
// other pod's. It is a folder in /run for each address, with an empty file for each
// name. Its stamp has the time at which our writers left the folder, so a change by
// anything else, such as an earlier release, has the index built again.
const stampName = "stamp"

// IndexedBy returns the folder with an index for At. Every writer must use the same function.
func (f Folder[T]) IndexedBy(addresses func(T) []netip.Addr) Folder[T] {
	f.addresses = addresses
	return f
}

// At returns the files that have one of the addresses. The zero address finds damaged files too.
func (f Folder[T]) At(addresses ...netip.Addr) (files []*File[T]) {
	changed := f.changed()
	if changed == 0 {
		return nil
	}
	if f.index("").modified(stampName) == changed || f.buildIndex() {
		var names []string
		for _, address := range addresses {
			names = append(names, f.index(address.String()).names(0)...)
		}
		slices.Sort(names)
		files = f.readAll(slices.Compact(names))
	} else {
		files = f.List(nil)
	}
	wanted := map[netip.Addr]bool{}
	for _, address := range addresses {
		wanted[address] = true
	}
	// A file that was damaged since is still found under the addresses that it had.
	return slices.DeleteFunc(files, func(file *File[T]) bool {
		return file.Err == nil && !slices.ContainsFunc(f.addressesOf(file), func(a netip.Addr) bool { return wanted[a] })
	})
}

func (f Folder[T]) index(sub string) layer {
	return layer{f.Dir.run, path.Join("index-"+f.name, sub)}
}

func (f Folder[T]) addressesOf(file *File[T]) []netip.Addr {
	switch {
	case file == nil:
		return nil
	case file.Err != nil:
		return []netip.Addr{{}}
	}
	return f.addresses(file.Value)
}

// changed differs after any file has come or gone. It is zero if there is no folder.
func (f Folder[T]) changed() (sum int64) {
	const storable = 1e18 // as a file's time, on any architecture
	for _, l := range f.layers() {
		sum = (sum + l.modified("")) % storable
	}
	return sum
}

func (f Folder[T]) indexIsCurrent() bool { return f.index("").modified(stampName) == f.changed() }

func (f Folder[T]) stampIndex() error {
	index, changed := f.index(""), unix.NsecToTimespec(f.changed())
	stamp := func() error { return index.setModTime(path.Join(index.dir, stampName), changed) }
	if stamp() == nil {
		return nil
	}
	return cmp.Or(index.touch(stampName), stamp())
}

func (f Folder[T]) buildIndex() (ok bool) {
	if f.Dir.access == ReadOnly || f.Dir.run.err != nil {
		return false
	}
	defer f.Dir.lockForWriting(f.index("").dir)()
	if f.indexIsCurrent() {
		return true // a writer was halfway
	}
	var err error
	for _, file := range f.List(nil) {
		for _, address := range f.addressesOf(file) {
			err = cmp.Or(err, f.index(address.String()).touch(path.Base(file.Path)))
		}
	}
	return err == nil && f.stampIndex() == nil
}

// updateIndex comes before a change from one file to another, either of which may
// be nil. Its result is called after the change.
func (f Folder[T]) updateIndex(name string, from, to *File[T]) (done func(applied bool)) {
	if f.addresses == nil || f.Dir.run.err != nil {
		return func(bool) {}
	}
	unlock := f.Dir.lockForWriting(f.index("").dir)
	current, wanted := f.indexIsCurrent(), f.addressesOf(to)
	for _, address := range wanted {
		if !current || !slices.Contains(f.addressesOf(from), address) {
			current = f.index(address.String()).touch(name) == nil && current
		}
	}
	return func(applied bool) {
		defer unlock()
		for _, address := range f.addressesOf(from) {
			if index := f.index(address.String()); applied && !slices.Contains(wanted, address) && index.remove(name) == nil {
				_ = index.unlink(index.dir) // it stays while another file has the address
			}
		}
		if current && applied {
			_ = f.stampIndex() // without it the next reader builds the index again
		}
	}
}

// modified returns zero for what is not there.
func (l layer) modified(name string) int64 {
	if l.err == nil {
		if stat, err := l.stat(path.Join(l.dir, name)); err == nil {
			return stat.Mtim.Nano()
		}
	}
	return 0
}

func (l layer) touch(name string) error {
	return l.inFolder(func() error { return l.writeFile(path.Join(l.dir, name), nil) })
}
