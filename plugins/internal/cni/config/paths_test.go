package config

import (
	"fmt"
	"os"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestOnlyPathsThatNobodyElseCanChangePass(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh(`cd /opt; mkdir own; mkdir -m 775 group; mkdir -m 777 open; mkdir -m 1777 sticky; mkdir {group,open,sticky}/own
			install -m 644 /dev/null own/own.log; install -m 666 /dev/null own/open.log; install -m 644 /dev/null sticky/own.log
			ln -s own to-own; ln -s /opt/open to-open; ln -s absent to-nowhere; ln -s loop loop
			ln -s /opt/own open/hop; ln -s open/hop by-open`)
		for _, row := range []struct{ key, path, problem string }{
			{"dataDir", "own", ""},
			{"dataDir", "own/new/deep", ""},
			{"dataDir", "group/own", ""},
			{"dataDir", "sticky/own", ""},
			{"dataDir", "to-own/new", ""},
			{"dataDir", "group", `"/opt/group" has mode 0775`},
			{"dataDir", "open/own", `"/opt/open" has mode 0777`},
			{"dataDir", "sticky/new", `"/opt/sticky" has mode`},
			{"dataDir", "to-open/own", `"/opt/open" has mode 0777`},
			{"dataDir", "by-open", `"/opt/open" has mode 0777`},
			{"dataDir", "to-nowhere", "leads nowhere"},
			{"dataDir", "loop", "leads nowhere"},
			{"logFile", "own/own.log", ""},
			{"logFile", "own/new.log", ""},
			{"logFile", "own/open.log", "has mode 0666"},
			{"logFile", "sticky/own.log", `"/opt/sticky" has mode`},
			{"hostRoot", "own", ""},
			{"hostRoot", "open", "has mode 0777"},
			{"hostRoot", "absent", "no such folder"},
			{"hostRoot", "own/own.log", "no such folder"},
		} {
			given := Defaults()
			*map[string]*string{"dataDir": &given.DataDir, "logFile": &given.LogFile, "hostRoot": &given.HostRoot}[row.key] = "/opt/" + row.path

			got, err := CheckPaths(given)

			if row.problem == "" {
				testbed.Equal(n, row.path, err, nil)
				testbed.Equal(n, "settings", got, given)
			} else {
				n.Contains(fmt.Sprint(err), "invalid-config: "+row.key, row.path, row.problem)
				testbed.Equal(n, "settings", got, Defaults())
			}
		}
	})
}

func TestPathsAreJudgedAsTheHostSeesThem(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("mkdir -p /opt/data /opt/host/opt; mkdir -m 777 /opt/host/opt/data")
		settings := Defaults()
		settings.HostRoot, settings.DataDir = "/opt/host", "/opt/data"
		_, err := CheckPaths(settings)
		n.Contains(fmt.Sprint(err), "dataDir", "has mode 0777")
	})
}

func TestOnlyRootAndThisUserAreTrusted(t *testing.T) {
	if !isTrusted(0) || !isTrusted(os.Geteuid()) || isTrusted(os.Geteuid()+4321) {
		t.Error("another user is trusted, or one of those is not")
	}
}
