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
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	kubeconfigFile = "/etc/kubernetes/admin.yaml"
	tokenFile      = "/etc/kubernetes/tokens.csv"
	signingKeyFile = "/etc/kubernetes/signing.key"
	// The API server makes its own certificate here.
	certDir  = "/etc/kubernetes/pki"
	certFile = certDir + "/apiserver.crt"
	etcdURL  = "http://127.0.0.1:2379"
)

const kubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://` + testbed.NodeV4 + `:6443", certificate-authority: ` + certFile + `}}]
users: [{name: admin, user: {token: %s}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
`

// cluster is Kubernetes on one node, in which every component is the administrator.
type cluster struct {
	kubelet
	env []string
}

func (h host) startCluster() cluster {
	h.Helper()
	env := append(h.unpacked("cluster"), "KUBECONFIG="+kubeconfigFile, "HOME=/root")
	start := func(words ...string) { h.startDaemon(words[0], env, words...) }
	h.writeCredentials()

	start("etcd", "--data-dir=/var/lib/etcd", "--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL, "--listen-peer-urls=http://127.0.0.1:2380")
	start("kube-apiserver", "--etcd-servers="+etcdURL, "--advertise-address="+testbed.NodeV4, "--cert-dir="+certDir,
		"--token-auth-file="+tokenFile, "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/24",
		"--service-account-issuer=test", "--service-account-key-file="+signingKeyFile, "--service-account-signing-key-file="+signingKeyFile,
		// These two need controllers that are left out below.
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition")
	runtime := h.startContainerd()
	h.await("the API server's certificate", func() bool { _, err := os.Stat(certFile); return err == nil })
	h.await("the API server", func() bool { return h.Exec([]string{"kubectl", "get", "--raw=/readyz"}, within(env)).Exit == 0 })

	const joined = "--kubeconfig=" + kubeconfigFile
	start("kube-controller-manager", joined, "--leader-elect=false", "--secure-port=0", "--controllers=daemonset,garbagecollector")
	start("kube-scheduler", joined, "--leader-elect=false", "--secure-port=0")
	c := cluster{runtime.startKubelet(joined), env}
	c.kubectl("wait", "--for=create", "node/"+nodeName, timeoutFlag)
	// The size of the connection table is the machine's, so kube-proxy must leave it.
	start("kube-proxy", joined, "--hostname-override="+nodeName, "--cluster-cidr=10.89.0.0/24", "--conntrack-max-per-core=0", "--oom-score-adj=0")
	h.await("kube-proxy's rules", func() bool { return strings.Contains(h.Rules(h.Store), "KUBE-SVC-") })

	h.Cleanup(func() {
		if h.Failed() {
			h.Logf("the pods said:\n%s", h.TrySh("tail -n 30 /var/log/pods/*/*/*.log").Stdout)
			h.Logf("the cluster's events:\n%s", h.Exec([]string{"kubectl", "events", "--all-namespaces", "--types=Warning"}, within(env)).Stdout)
		}
	})
	return c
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

func (c cluster) kubectl(words ...string) {
	c.Helper()
	c.Exec(append([]string{"kubectl"}, words...), within(c.env)).OK()
}

func (c cluster) helm(words ...string) {
	c.Helper()
	c.Exec(append([]string{"helm", "--namespace=kube-system"}, words...), within(c.env)).OK()
}

func (c cluster) apply(manifest string) {
	c.Helper()
	c.Exec([]string{"kubectl", "apply", "--filename=-"}, within(c.env), testbed.Stdin(manifest)).OK()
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
