package agent

import (
	"context"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/kubeapi"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

const (
	apiTimeout = 10 * time.Second
	// tokenCacheTime outlasts the 10 s for which the API server remembers that a token was good.
	tokenCacheTime = 12 * time.Second
)

// connectToKubernetes makes no request itself. Without a token the agent does all but what needs one.
func (a *agent) connectToKubernetes() error {
	klog.SetLogger(logr.Discard()) // client-go's failures are logged where they are returned
	config, err := rest.InClusterConfig()
	if err != nil {
		return err
	}
	config.Timeout = apiTimeout
	client, err := kubeapi.NewClient(*config)
	if err != nil {
		return err
	}
	if a.nodeName != "" {
		a.events = newEvents(client, a.nodeName, a.log)
	}
	if a.daemonSetName != "" && !a.keepOnDelete && (a.install || a.uninstall) {
		a.daemonSet = &daemonSet{agent: a, client: client}
	}
	return nil
}

// daemonSet tells the deletion of the agent's DaemonSet from any other end of its pod.
type daemonSet struct {
	*agent
	client *rest.RESTClient
	// wasFound proves that the name and the token were good, so a later failure is news.
	wasFound atomic.Bool
}

func (d *daemonSet) get(ctx context.Context) (object metav1.PartialObjectMetadata, err error) {
	namespace, name, _ := strings.Cut(d.daemonSetName, "/")
	request := d.client.Get().AbsPath("/apis/apps/v1").Namespace(namespace).Resource("daemonsets").Name(name)
	err = request.Do(ctx).Into(&object)
	return object, err
}

// find asks until it has seen the DaemonSet once. On a new node, kube-proxy may start after the agent.
func (d *daemonSet) find(ctx context.Context) {
	for wait := time.Second; ctx.Err() == nil; wait = min(2*wait, 5*time.Minute) {
		_, err := d.get(ctx)
		if err == nil {
			d.wasFound.Store(true)
			d.log.Infof("deleting DaemonSet %s will put the stock plugins back", d.daemonSetName)
			return
		}
		d.log.WithError(err).Warn("cannot read the DaemonSet yet; until then, deleting it leaves the plugins installed")
		sleep(ctx, wait)
	}
}

// isDeleted is false if it cannot tell.
//
// `helm uninstall` and `kubectl delete -f` remove the service account along with the DaemonSet, so the
// usual sign is a token that is no longer accepted. A role that is gone while the token stays good is no sign.
// A pod that is deleted by force loses its token too, but is killed or has a successor before the second request.
func (d *daemonSet) isDeleted(ctx context.Context) bool {
	if d == nil || !d.wasFound.Load() {
		return false
	}
	object, err := d.get(ctx)
	if apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) {
		sleep(ctx, tokenCacheTime)
		object, err = d.get(ctx)
	}
	isNotFound := apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) // that would be a proxy's
	switch {
	case err == nil:
		return object.DeletionTimestamp != nil
	case isNotFound || apierrors.IsUnauthorized(err):
		return true
	}
	d.log.WithError(err).Warn("cannot tell whether the DaemonSet was deleted")
	return false
}

// lockPresence takes the shared lock that each agent of the node holds. It waits for one that is uninstalling.
func (a *agent) lockPresence() (lock *os.File, err error) {
	err = a.node.Files().Do(func() error {
		_ = os.MkdirAll(state.RunDir, 0o700) // the next step tells of a failure
		lock, err = os.Open(state.RunDir)
		return err
	})
	if err != nil {
		return nil, err
	}
	return lock, unix.Flock(int(lock.Fd()), unix.LOCK_SH)
}

func isOnlyAgent(presence *os.File) bool {
	return unix.Flock(int(presence.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
}
