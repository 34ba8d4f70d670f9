package logging

import (
	"encoding/json"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

const (
	// OperationsFile has a line of JSON for each call, for the agent to count. The log
	// would not serve, since each network chooses its own file and level.
	OperationsFile = "/run/portmap-shim/operations"
	// OperationsLimit is the size at which calls stop appending, because no agent empties the file.
	OperationsLimit = 1 << 20
)

// Operation is how one call from the runtime ended.
type Operation struct {
	Verb string `json:"verb"`
	// Cause is empty after a success. A DEL that could not clean up has one.
	Cause cause.Kind    `json:"cause,omitempty"`
	Took  time.Duration `json:"took"`
}

// CountOperation appends to OperationsFile, if an agent has made it. It never fails.
func CountOperation(host mountns.Namespace, verb string, took time.Duration, err error) {
	operation := Operation{Verb: verb, Took: took}
	if err != nil {
		operation.Cause = cause.Of(err).Kind
	}
	Within(operationsWait, func() { _ = host.Do(operation.append) })
}

func (o Operation) append() error {
	file, err := os.OpenFile(OperationsFile, os.O_WRONLY|os.O_APPEND|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || info.Size() >= OperationsLimit {
		return err
	}
	return json.NewEncoder(file).Encode(o)
}
