# Keeps portmap-shim installed on every node, and the node's host ports in repair.
# Push the image that `make dist` builds, and put its name below. conf/chart gives the same
# by default, and has presets for flannel, Calico, k3s and RKE2.
#
# Deleting the DaemonSet leaves the plugin installed. To go back to stock portmap,
# first roll it out with --uninstall in place of --install.
#
# Trust this pod as you trust root on the node: it places programs that the runtime
# runs as root, and a read-only mount closes neither sockets nor the mounts below it.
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
      labels: {app.kubernetes.io/name: portmap-shim}
    spec:
      # The rules are in the node's network namespace. It also lets this pod start
      # on a node whose CNI plugins are failing.
      hostNetwork: true
      automountServiceAccountToken: false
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
            # Add --as-portmap where flannel, Calico or Cilium writes the conflist.
            - --install
            - --bin-dir=/opt/cni/bin
            - --conf-dir=/etc/cni/net.d
            - --host-root=/host
            - --listen=[$(NODE_IP)]:9651 # the brackets suit both families
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: 9651}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          # The memory limit also covers the node's iptables, which the agent runs, on a large ruleset.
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
                - DAC_OVERRIDE # only where root does not own the folders of plugins and conflists
                - SYS_PTRACE # only for cri-dockerd, whose pods' namespaces are at /proc/PID/ns/net
          volumeMounts:
            # Pods' namespaces are mounts in /run/netns. With propagation, the agent sees
            # those of later pods, and keeps none alive that the node has let go.
            - {name: root, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # The folders above --bin-dir and --conf-dir. A mount of a folder itself
            # would be lost when an installer replaces that folder.
            - {name: plugins, mountPath: /host/opt/cni}
            - {name: conflists, mountPath: /host/etc/cni}
            # Records and pending teardowns, the locks shared with the plugin, and its log.
            - {name: data, mountPath: /host/var/lib/cni/portmap-shim}
            - {name: locks, mountPath: /host/run/portmap-shim}
            - {name: log, mountPath: /host/var/log/portmap-shim}
            # Only for --wrap: a wrapped plugin's teardown, run again, has host-local free the address.
            - {name: addresses, mountPath: /host/var/lib/cni/networks}

      volumes:
        - {name: root, hostPath: {path: /, type: Directory}}
        - {name: plugins, hostPath: {path: /opt/cni, type: DirectoryOrCreate}}
        - {name: conflists, hostPath: {path: /etc/cni, type: DirectoryOrCreate}}
        - {name: data, hostPath: {path: /var/lib/cni/portmap-shim, type: DirectoryOrCreate}}
        - {name: locks, hostPath: {path: /run/portmap-shim, type: DirectoryOrCreate}}
        - {name: log, hostPath: {path: /var/log/portmap-shim, type: DirectoryOrCreate}}
        - {name: addresses, hostPath: {path: /var/lib/cni/networks, type: DirectoryOrCreate}}
