package config

import "strings"

// PodIn returns the "namespace/name" that a value of CNI_ARGS has.
func PodIn(args string) string {
	var namespace, name string
	for pair := range strings.SplitSeq(args, ";") {
		switch key, value, _ := strings.Cut(pair, "="); key {
		case "K8S_POD_NAMESPACE":
			namespace = value + "/"
		case "K8S_POD_NAME":
			name = value
		}
	}
	if name == "" {
		return ""
	}
	return strings.TrimPrefix(namespace+name, "/")
}
