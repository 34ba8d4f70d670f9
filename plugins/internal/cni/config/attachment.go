package config

import (
	"errors"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Attachment returns what the request asks for, and its prevResult. Even with an
// error it has the good parts of the request.
func (r *Request) Attachment(id hostport.ID, pod string) (hostport.Attachment, Result, error) {
	options, badOptions := r.Options()
	mappings, badMappings := r.Mappings()
	previous, badPrevious := r.Previous()
	a := hostport.Attachment{
		ID: id, Pod: pod, Mappings: mappings, Options: options,
		Addresses: previous.Targets(id.Interface), DefaultRoutes: previous.DefaultRoutes(),
	}
	return a, previous, errors.Join(badOptions, badMappings, badPrevious)
}
