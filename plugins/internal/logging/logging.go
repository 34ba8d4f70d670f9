// Package logging sets up the log: JSON lines in a file of bounded size, and
// warnings and errors on stderr too. A log that is full or hangs fails nothing.
package logging

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

// PodField is the field that holds a pod's "namespace/name".
const PodField = "pod"

// maxFieldLength bounds a field, so that one transaction cannot fill the log.
const maxFieldLength = 16 << 10

// New returns a log that writes warnings and errors to stderr, and nothing else
// until AddFile is called.
func New(stderr io.Writer) *logrus.Entry {
	logger := logrus.New()
	logger.Out, logger.Level = io.Discard, logrus.WarnLevel
	formatter := &logrus.TextFormatter{DisableColors: true, DisableTimestamp: true}
	logger.Formatter = sinks{{logrus.WarnLevel, formatter, Stderr(stderr)}}
	return logrus.NewEntry(logger)
}

// AddFile makes a log from New write to a file of the host's as well. An empty path adds none.
func AddFile(log *logrus.Entry, host mountns.Namespace, path string, level logrus.Level) {
	if path == "" {
		return
	}
	log.Logger.SetLevel(max(level, logrus.WarnLevel))
	formatter := &logrus.JSONFormatter{TimestampFormat: time.RFC3339Nano, DisableHTMLEscape: true}
	file := sink{level, formatter, &limitedWait{out: boundedFile{host, path}, left: FileWait}}
	log.Logger.SetFormatter(append(log.Logger.Formatter.(sinks), file))
}

// Failure adds an error and its root cause to a line.
func Failure(log *logrus.Entry, err error) *logrus.Entry {
	return log.WithFields(logrus.Fields{"cause": cause.Of(err).Kind, logrus.ErrorKey: Message(err)})
}

// Message puts an error on one line that starts with its cause and stands alone.
func Message(err error) string {
	var parts []string
	for _, failure := range Causes(err) {
		parts = append(parts, failure.Error())
	}
	return Clip(strings.Join(parts, "; also "))
}

// Causes returns the cause of each error that was joined into err; none for nil.
func Causes(err error) (causes []*cause.Error) {
	joined, ok := err.(interface{ Unwrap() []error })
	switch {
	case ok:
		for _, part := range joined.Unwrap() {
			causes = append(causes, Causes(part)...)
		}
	case err != nil:
		causes = append(causes, cause.Of(err))
	}
	return causes
}

// Clip cuts a text that is too long for a log line.
func Clip(text string) string {
	if len(text) <= maxFieldLength {
		return text
	}
	return fmt.Sprintf("%s... (%d bytes in all)", strings.ToValidUTF8(text[:maxFieldLength], ""), len(text))
}

// sink is one destination, with a level and a format of its own.
type sink struct {
	level     logrus.Level
	formatter logrus.Formatter
	out       io.Writer
}

// sinks are the logger's formatter. As hooks, they would leave it to format each line once more, for nobody.
type sinks []sink

func (all sinks) Format(entry *logrus.Entry) ([]byte, error) {
	entry.Time = entry.Time.UTC()
	entry.Buffer = nil // else each formatter would append to the last one's line
	for _, s := range all {
		if entry.Level <= s.level {
			line, _ := s.formatter.Format(entry)
			_, _ = s.out.Write(line)
		}
	}
	return nil, nil
}
