package agent

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
)

// A write waits for a random time below one of these, since many nodes may have the same news at once.
const (
	// eventSpread is for the first write after a pause, and for every event about a repair.
	eventSpread = 10 * time.Second
	// findingsGap is for the further writes about findings, so that a full node's pods hear within 30 s.
	findingsGap = 100 * time.Millisecond
)

func newEvents(client *rest.RESTClient, nodeName string, log *logrus.Logger) *events {
	recorder := func(gap time.Duration) record.EventRecorder {
		broadcaster := record.NewBroadcaster()
		broadcaster.StartRecordingToSink(&eventSink{client: client, log: log, gap: gap})
		return broadcaster.NewRecorder(nil, corev1.EventSource{Component: "portmap-shim-agent", Host: nodeName})
	}
	return &events{
		// kubelet gives the name as the UID too, and `kubectl describe node` looks for that.
		node:     corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: nodeName, UID: types.UID(nodeName)},
		findings: recorder(findingsGap),
		repairs:  recorder(eventSpread),
	}
}

// eventSink is a record.EventSink that paces its writes. One goroutine calls it.
type eventSink struct {
	record.EventSink // for Update, which the recorder never calls

	client    *rest.RESTClient
	log       *logrus.Logger
	gap       time.Duration
	lastWrite time.Time
	// isFailing keeps a run of failures to one line in the log.
	isFailing bool
}

func (s *eventSink) Create(event *corev1.Event) (*corev1.Event, error) {
	return s.write(event, s.client.Post().Body(event))
}

func (s *eventSink) Patch(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	return s.write(event, s.client.Patch(types.StrategicMergePatchType).Name(event.Name).Body(patch))
}

func (s *eventSink) write(event *corev1.Event, request *rest.Request) (*corev1.Event, error) {
	longestWait := s.gap
	if time.Since(s.lastWrite) > eventSpread {
		longestWait = eventSpread
	}
	time.Sleep(rand.N(longestWait))

	var written corev1.Event
	err := request.Namespace(event.Namespace).Resource("events").Do(context.Background()).Into(&written)
	s.lastWrite = time.Now()
	// The recorder creates an event anew if the one to patch has expired.
	failed := err != nil && !apierrors.IsNotFound(err)
	if failed && !s.isFailing {
		s.log.WithError(err).Warn("cannot write Kubernetes events")
	}
	s.isFailing = failed
	return &written, err
}
