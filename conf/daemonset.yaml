# Keeps portmap-shim installed on every node, and the node's host ports in repair.
# Push the image that `make dist` builds, and put its name below. conf/chart gives the same by default.
#
# `kubectl delete -f` on this file puts the stock plugins back on every node.
#
# Trust this pod as you trust root on the node: it places programs that the runtime runs as root.
# Its namespace needs the Pod Security level "privileged".
apiVersion: v1
kind: ServiceAccount
metadata:
  name: portmap-shim
  namespace: kube-system
  labels: {app.kubernetes.io/name: portmap-shim}
---
# An event goes to the namespace of its pod. A repeat is a patch of its count.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: portmap-shim-kube-system
  labels: {app.kubernetes.io/name: portmap-shim}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: portmap-shim-kube-system
  labels: {app.kubernetes.io/name: portmap-shim}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: portmap-shim-kube-system}
subjects: [{kind: ServiceAccount, name: portmap-shim, namespace: kube-system}]
---
# A stopping agent asks for its DaemonSet, to tell a deletion from an upgrade.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: portmap-shim
  namespace: kube-system
  labels: {app.kubernetes.io/name: portmap-shim}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [portmap-shim], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: portmap-shim
  namespace: kube-system
  labels: {app.kubernetes.io/name: portmap-shim}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: portmap-shim}
subjects: [{kind: ServiceAccount, name: portmap-shim, namespace: kube-system}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portmap-shim
  namespace: kube-system
  labels: {app.kubernetes.io/name: portmap-shim}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: portmap-shim}
  # The plugin works while its agent is replaced. A release that cannot install stops the roll-out.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: portmap-shim
        app.kubernetes.io/component: portmap-shim-agent # `kubectl portmap-shim` finds the agents by this
    spec:
      # The rules are in the node's network namespace. It also lets this pod start
      # on a node whose CNI plugins are failing.
      hostNetwork: true
      serviceAccountName: portmap-shim
      terminationGracePeriodSeconds: 60 # time to ask the API server twice, and then to uninstall
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists

      containers:
        - name: agent
          image: localhost/portmap-shim:latest
          imagePullPolicy: IfNotPresent
          command: [/portmap-shim-agent]
          args:
            - --install
            - --wrap=bridge,firewall,ptp
            - --host-root=/host
            - --node-name=$(NODE_NAME)
            - --daemonset=$(POD_NAMESPACE)/portmap-shim
            - --listen=[$(NODE_IP)]:9651 # the brackets suit both families
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          # These two go with --listen. There is no liveness probe: an agent that is stuck exits by itself.
          ports:
            - {name: metrics, containerPort: 9651}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          # The agent keeps to a quarter of the memory limit. The rest is for the node's iptables, which it runs.
          resources:
            requests: {cpu: 5m, memory: 40Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # Under SELinux, an ordinary container may neither write the node's folders nor run its programs.
            seLinuxOptions: {type: spc_t}
            # One thread enters /host, after unshare(2). The default profile allows that
            # call only with SYS_ADMIN, which would grant far more.
            seccompProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add:
                - SYS_CHROOT # to run the node's iptables, under /host
                - NET_ADMIN # to read and write rules
                - NET_RAW # iptables-legacy talks to the kernel through a raw socket
                - DAC_OVERRIDE # only where root does not own the folders of plugins
                - SYS_PTRACE # only for cri-dockerd, whose pods' namespaces are at /proc/PID/ns/net
          volumeMounts:
            # A folder of plugins may be anywhere. Pods' namespaces are mounts in /run/netns: with
            # propagation, the agent sees those of later pods, and keeps none alive that the node has let go.
            - {name: root, mountPath: /host, mountPropagation: HostToContainer}

      volumes:
        - {name: root, hostPath: {path: /, type: Directory}}
