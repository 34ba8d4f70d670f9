package plugin

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// workerVariable holds the parent's PID in the child process that does a DEL's
// work. A wrapped plugin that inherits it has another parent.
const workerVariable = "PORTMAP_SHIM_DEL_WORKER"

// moveToWorker runs this DEL again in a child process, and exits 0 however that
// ends. It returns in the child, and here if none is needed or can be started.
//
// Behind another program's nftables commit, both sending a change and closing
// the socket sleep in the kernel, where not even SIGKILL reaches. The runtime
// waits for the whole process, so only one that opens no socket can end in time.
func moveToWorker() {
	if isWorker() {
		_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0) // else ps shows "exe"
		return
	}
	if !othersUseNetfilter() {
		return // a second process would make the usual DEL a third slower
	}
	// The kernel sends Pdeathsig when the forking thread ends, not the process.
	runtime.LockOSThread()
	worker := &exec.Cmd{
		Path: "/proc/self/exe", Args: os.Args, Env: append(os.Environ(), fmt.Sprint(workerVariable, "=", os.Getpid())),
		// The runtime waits for its pipes too, so the worker does not get them to write to.
		Stdin: os.Stdin, Stderr: logging.Stderr(os.Stderr),
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	}
	stdout, err := worker.StdoutPipe()
	if err != nil || worker.Start() != nil {
		runtime.UnlockOSThread()
		return
	}
	if size, _ := stdout.Read(make([]byte, 1)); size > 0 {
		time.AfterFunc(logWait, func() { os.Exit(0) })
	}
	if _ = worker.Wait(); !worker.ProcessState.Success() { // a closed stderr is no failure of the work
		crash := fmt.Errorf("its work ended with %s", worker.ProcessState)
		logging.Failure(defaultLog(Del), crash).Error("DEL crashed; it reports success")
	}
	os.Exit(0)
}

// othersUseNetfilter reports whether another program has the socket open that a commit
// needs. Other calls of this plugin do not count, since their commits are short.
func othersUseNetfilter() bool {
	sockets, _ := os.ReadFile("/proc/net/netlink") // without /proc no worker can start either
	self, _ := os.Stat("/proc/self/exe")
	for line := range strings.Lines(string(sockets)) {
		// The columns are the address, the protocol and the port: 0 for the kernel, and else mostly the owner's PID.
		fields := strings.Fields(line)
		isNetfilter := len(fields) > 2 && fields[1] == strconv.Itoa(syscall.NETLINK_NETFILTER)
		if !isNetfilter || fields[2] == "0" {
			continue
		}
		if program, err := os.Stat("/proc/" + fields[2] + "/exe"); err != nil || !os.SameFile(program, self) {
			return true
		}
	}
	return false
}

// isWorker reports whether moveToWorker started this process.
func isWorker() bool { return os.Getenv(workerVariable) == fmt.Sprint(os.Getppid()) }
