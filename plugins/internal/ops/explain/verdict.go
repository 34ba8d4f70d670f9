package explain

import (
	"encoding/json"
	"fmt"
	"strings"
)

// Code is the stable name of a verdict.
type Code string

// The codes.
const (
	OK             Code = "ok"
	NoMapping      Code = "no-mapping"
	RulesMissing   Code = "rules-missing"
	Shadowed       Code = "shadowed"
	Diverted       Code = "diverted"
	Dropped        Code = "dropped"
	ForwardingOff  Code = "forwarding-off"
	AddressMissing Code = "address-missing"
	Unreachable    Code = "unreachable"
	NotListening   Code = "not-listening"
	NoPacket       Code = "no-packet"
	Unknown        Code = "unknown"
)

// Status is how a step went.
type Status string

// The statuses. A note is worth knowing, and is not the cause.
const (
	Pass Status = "ok"
	Note Status = "note"
	Fail Status = "fail"
)

// Step is one place on the way from the node's address to the pod's socket. The zero Step has nothing to say.
type Step struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`

	// Code is set if the step failed, and for a note of a fault that stops only some clients.
	Code Code `json:"-"`
	// Rules are those that Detail speaks of.
	Rules []string `json:"-"`
	// Advice leads up to the Commands, which cure the fault. A command that only shows more is part of the advice.
	Advice   string   `json:"-"`
	Commands []string `json:"-"`
	// certain is true of a failure that no other connection could disprove.
	certain bool
}

// nothingToSay is the outcome of a check that has found nothing.
var nothingToSay Step

// Evidence is the detail and the rules in one text.
func (s Step) Evidence() string { return withList(s.Detail, s.Rules) }

// Remedy is the advice and the commands in one text.
func (s Step) Remedy() string { return withList(s.Advice, s.Commands) }

func withList(text string, items []string) string {
	if len(items) == 0 {
		return text
	}
	return text + ": `" + strings.Join(items, "`, `") + "`"
}

// Verdict is the step that says why a port works or does not.
type Verdict struct{ Step }

// MarshalJSON gives the evidence and the remedy as texts, and their rules and commands once more as lists.
func (v Verdict) MarshalJSON() ([]byte, error) {
	return json.Marshal(struct {
		Code     Code     `json:"code"`
		Evidence string   `json:"evidence"`
		Remedy   string   `json:"remedy"`
		Rules    []string `json:"rules,omitempty"`
		Commands []string `json:"commands,omitempty"`
	}{v.Code, v.Evidence(), v.Remedy(), v.Rules, v.Commands})
}

func pass(format string, args ...any) Step {
	return Step{Status: Pass}.adding(format, args...)
}

func note(format string, args ...any) Step {
	return Step{Status: Note}.adding(format, args...)
}

// suspect is a failure that may spare the client who is traced.
func suspect(code Code, format string, args ...any) Step {
	return Step{Status: Fail, Code: code}.adding(format, args...)
}

func fail(code Code, format string, args ...any) Step { return suspect(code, format, args...).proven() }

// proven makes a suspicion into the explanation of a packet's fate.
func (s Step) proven() Step {
	if s.Code != "" {
		s.Status, s.certain = Fail, true
	}
	return s
}

// excused makes a note of a suspicion that does not hold for every client.
func (s Step) excused() Step {
	if s.Status == Fail {
		s.Status = Note
	}
	return s
}

func (s Step) named(name string) Step {
	s.Name = name
	return s
}

func (s Step) adding(format string, args ...any) Step {
	s.Detail += fmt.Sprintf(format, args...)
	return s
}

func (s Step) advise(format string, args ...any) Step {
	s.Advice = fmt.Sprintf(format, args...)
	return s
}

// run adds a command to the remedy. It quotes each argument that is a string, so the format must have no name in it.
func (s Step) run(format string, args ...any) Step {
	for i, arg := range args {
		if name, ok := arg.(string); ok {
			args[i] = shellWord(name)
		}
	}
	s.Commands = append(s.Commands, fmt.Sprintf(format, args...))
	return s
}

// firstFault returns the first of the steps that has found one, or else the last.
func firstFault(steps ...Step) (step Step) {
	for _, step = range steps {
		if step.Code != "" {
			break
		}
	}
	return step
}

// shellWord quotes a name that anybody may have chosen, for a command that root will paste.
func shellWord(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:=@,+"
	if word != "" && strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
