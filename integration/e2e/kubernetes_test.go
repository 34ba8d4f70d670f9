//go:build e2e

package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	kubeconfigFile = "/etc/kubernetes/admin.yaml"
	tokenFile      = "/etc/kubernetes/tokens.csv"
	signingKeyFile = "/etc/kubernetes/signing.key"
	// The API server makes its own certificate here.
	certDir  = "/etc/kubernetes/pki"
	certFile = certDir + "/apiserver.crt"
	// manifestFile has what was last applied.
	manifestFile = "/tmp/applied.yaml"
	etcdURL      = "http://127.0.0.1:2379"
)

const kubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://` + testbed.NodeV4 + `:6443", certificate-authority: ` + certFile + `}}]
users: [{name: admin, user: {token: %s}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
`

// cluster is Kubernetes on one node, in which every component but the agent is the administrator.
type cluster struct {
	kubelet
	env []string
}

const (
	serviceRange = "10.96.0.0/24"
	joined       = "--kubeconfig=" + kubeconfigFile
)

func (h host) startCluster() cluster {
	h.Helper()
	env := append(h.unpacked("cluster"), "KUBECONFIG="+kubeconfigFile, "HOME=/root")
	start := func(words ...string) { h.startDaemon(words[0], env, words...) }
	h.writeCredentials()
	h.Sh("ip route add " + serviceRange + " dev lan0") // the node has no default route

	start("etcd", "--data-dir=/var/lib/etcd", "--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL, "--listen-peer-urls=http://127.0.0.1:2380")
	start("kube-apiserver", "--etcd-servers="+etcdURL, "--advertise-address="+testbed.NodeV4, "--cert-dir="+certDir,
		"--token-auth-file="+tokenFile, "--authorization-mode=RBAC", "--service-cluster-ip-range="+serviceRange,
		"--service-account-issuer=test", "--service-account-key-file="+signingKeyFile, "--service-account-signing-key-file="+signingKeyFile,
		"--kubelet-preferred-address-types=InternalIP",
		"--disable-admission-plugins=TaintNodesByCondition") // it needs a controller that is left out below
	runtime := h.startContainerd()
	h.await("the API server's certificate", func() bool { _, err := os.Stat(certFile); return err == nil })
	h.await("the API server", func() bool { return h.Exec([]string{"kubectl", "get", "--raw=/readyz"}, within(env)).Exit == 0 })

	start("kube-controller-manager", joined, "--leader-elect=false", "--secure-port=0", "--root-ca-file="+certFile,
		"--controllers=daemonset,garbagecollector,serviceaccount,root-ca-cert-publisher")
	start("kube-scheduler", joined, "--leader-elect=false", "--secure-port=0")
	c := cluster{runtime.startKubelet(joined, "--enable-server", "--anonymous-auth"), env}
	c.kubectl("wait", "--for=create", "node/"+nodeName, timeoutFlag)
	c.kubectl("wait", "--for=create", "serviceaccount/default", timeoutFlag)

	h.Cleanup(func() {
		if h.Failed() {
			h.Logf("the pods said:\n%s", h.TrySh("tail -n 30 /var/log/pods/*/*/*.log").Stdout)
			h.Logf("the cluster's events:\n%s", h.Exec([]string{"kubectl", "events", "--all-namespaces", "--types=Warning"}, within(env)).Stdout)
		}
	})
	return c
}

// startKubeProxy returns once the node reaches the API server's Service.
func (c cluster) startKubeProxy(mode string) (stop func()) {
	c.Helper()
	// The size of the connection table is the machine's, so kube-proxy must leave it.
	proxy := c.startDaemon("kube-proxy", c.env, "kube-proxy", joined, "--proxy-mode="+mode, "--hostname-override="+nodeName,
		"--cluster-cidr=10.89.0.0/24", "--conntrack-max-per-core=0", "--oom-score-adj=0")
	c.await("the API server's Service", func() bool {
		return c.tryKubectl("get", "--raw=/readyz", "--server=https://10.96.0.1", "--request-timeout=2s").Exit == 0
	})
	return func() {
		process, err := os.FindProcess(proxy.pid)
		c.Must(err)
		c.Must(process.Kill())
		_, _ = process.Wait()
	}
}

func (h host) writeCredentials() {
	h.Helper()
	token := rand.Text()
	h.WriteFile(tokenFile, token+",admin,admin,system:masters\n", 0o600)
	h.WriteFile(kubeconfigFile, fmt.Sprintf(kubeconfig, token), 0o600)
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	h.Must(err)
	der, err := x509.MarshalECPrivateKey(key)
	h.Must(err)
	h.WriteFile(signingKeyFile, string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})), 0o600)
}

var timeoutFlag = "--timeout=" + patience.String()

func (c cluster) tryKubectl(words ...string) testbed.Reply {
	c.Helper()
	return c.Exec(append([]string{"kubectl"}, words...), within(c.env))
}

func (c cluster) kubectl(words ...string) string {
	c.Helper()
	return c.tryKubectl(words...).OK().Stdout
}

func (c cluster) helm(words ...string) testbed.Reply {
	c.Helper()
	return c.Exec(append([]string{"helm", "--namespace=kube-system"}, words...), within(c.env))
}

func (c cluster) apply(manifest string) {
	c.Helper()
	c.WriteFile(manifestFile, manifest, 0o644)
	c.kubectl("apply", "--filename="+manifestFile)
}

// createPod returns the sandbox's ID, once the pod answers at the host port. The plugin must be the one that added it.
func (c cluster) createPod(name string, hostPort int, through plugin) string {
	c.Helper()
	c.awaitPlugin(through)
	c.apply(podManifest(name, hostPort))
	c.awaitAnswer(testbed.TCP(hostPort), name+":80")
	id := c.sandboxOf(name)
	testbed.Equal(c.Node, "portmap-shim added pod "+name, c.shimServed(testbed.Add, id), through == shim)
	return id
}

// deletePods returns after their teardown.
func (c cluster) deletePods(names ...string) {
	c.Helper()
	c.kubectl(append([]string{"delete", "pod", timeoutFlag}, names...)...)
}
