package netconf

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/libcni"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// CacheDirs are where libcni keeps a file for each attachment: by default, under Multus and under cri-dockerd.
var CacheDirs = []string{"/var/lib/cni/results", "/var/lib/cni/multus/results", "/var/lib/cni/cache/results"}

// CachedAt returns the time at which the host's runtime cached the attachment's ADD; zero if it has not.
func CachedAt(host mountns.Namespace, id hostport.ID) (written time.Time) {
	_ = host.Do(func() error { // a host that cannot be entered has no cache to show
		for _, dir := range CacheDirs {
			if info, err := os.Stat(cachePath(dir, id)); err == nil {
				written = info.ModTime()
			}
		}
		return nil
	})
	return written
}

func cachePath(dir string, id hostport.ID) string {
	return filepath.Join(dir, id.Network+"-"+id.Container+"-"+id.Interface)
}

// CachedAttachment is one ADD that a runtime has cached. The file outlives a
// reboot, so it does not prove that the pod runs.
type CachedAttachment struct {
	Container, Network, Interface, Netns string
	// Pod and PodUID are the "namespace/name" and the UID in CNI_ARGS.
	Pod, PodUID string
	// List is the conflist that the ADD used.
	List List
	// Result is empty if it cannot be read.
	Result    config.Result
	Addresses []netip.Prefix
	Added     time.Time
	// HasNetns is true if there is a file at Netns.
	HasNetns bool
	// Runs also requires that the ADD was in this boot. A clock that was set forward
	// makes it false of a running pod, so nothing may be removed because of it.
	Runs bool

	capabilityArgs map[string]any
}

// ID names the attachment.
func (a CachedAttachment) ID() hostport.ID {
	return hostport.ID{Network: a.Network, Container: a.Container, Interface: a.Interface}
}

// ReadCache returns the host's attachments, except those whose file cannot be read.
func ReadCache(host mountns.Namespace) (attachments []CachedAttachment) {
	_ = host.Do(func() error { // a host that cannot be entered has none to show
		for _, dir := range CacheDirs {
			attachments = append(attachments, readCache(dir)...)
		}
		return nil
	})
	return attachments
}

func readCache(dir string) (attachments []CachedAttachment) {
	all, _ := libcni.NewCNIConfigWithCacheDir(nil, filepath.Dir(dir), nil).GetCachedAttachments("")
	booted := time.Now().Add(-pod.Uptime())
	for _, cached := range all {
		var args string
		for _, pair := range cached.CniArgs {
			args += pair[0] + "=" + pair[1] + ";"
		}
		a := CachedAttachment{
			Container: cached.ContainerID, Network: cached.Network, Interface: cached.IfName, Netns: cached.NetNS,
			Pod: config.PodIn(args), PodUID: config.PodUIDIn(args),
			List: parseList(cached.Config), capabilityArgs: cached.CapabilityArgs,
		}
		// libcni's own reader converts the result, and panics on a null in it.
		var file struct{ Result json.RawMessage }
		path := cachePath(dir, a.ID())
		text, _ := os.ReadFile(path)
		if info, err := os.Stat(path); err == nil && json.Unmarshal(text, &file) == nil {
			a.Result, _ = config.ParseResult(file.Result)
			a.Added = info.ModTime()
		}
		for _, link := range a.Result.Interfaces {
			a.Netns = cmp.Or(a.Netns, link.Sandbox) // older runtimes name it only there
		}
		_, err := os.Stat(a.Netns)
		a.Addresses, a.HasNetns = a.Result.Addresses(""), err == nil
		a.Runs = a.HasNetns && !a.Added.Before(booted)
		attachments = append(attachments, a)
	}
	return attachments
}

// PortMapRequest returns what the runtime would send to the plugin that maps ports, with the cached result as
// prevResult; nil if List has none. For a wrapper, it is what the wrapper's delegate would get.
func (a CachedAttachment) PortMapRequest() *config.Request {
	for _, use := range UsesOf([]List{a.List}, Stock, Shim) {
		if conf, err := use.Input(a.Result.Text, a.capabilityArgs); err == nil {
			request, _ := config.Parse(conf.Bytes) // libcni wrote it as an object
			return request
		}
	}
	return nil
}

// Mappings returns the ports that the runtime had for the pod, whether or not it
// gave them to a plugin. It returns none if they are not valid.
func (a CachedAttachment) Mappings() hostport.Mappings {
	text, _ := json.Marshal(map[string]any{"runtimeConfig": a.capabilityArgs}) // it was read from JSON
	request, _ := config.Parse(text)                                           // and is an object
	mappings, _ := request.Mappings()
	return mappings
}
