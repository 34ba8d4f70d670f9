# Installs portmap-shim on every node, and then keeps the node's host ports in repair.
# Build the image with conf/Containerfile, and put its name in both containers.
#
# Deleting the DaemonSet leaves the plugin installed. To go back to stock portmap,
# first roll it out with "uninstall" in place of "install".
#
# Trust this pod as you trust root on the node: it places programs that the runtime
# runs as root, and a read-only mount closes neither sockets nor the mounts below it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portmap-shim
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: portmap-shim}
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

      initContainers:
        - name: install
          image: localhost/portmap-shim
          imagePullPolicy: IfNotPresent
          # Add --as-portmap where flannel, Calico or k3s writes the conflist.
          args: [install, --host-root, /host]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # One thread enters /host, after unshare(2). The default profile allows that
            # call only with SYS_ADMIN, which would grant far more.
            seccompProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add:
                - SYS_CHROOT # to run the node's iptables, under /host
                - NET_ADMIN # to read and write rules; install first checks that an ADD could succeed
                - NET_RAW # iptables-legacy talks to the kernel through a raw socket; nft mode does without
          volumeMounts:
            - {name: root, mountPath: /host, readOnly: true}
            - {name: plugins, mountPath: /host/opt/cni/bin}
            - {name: conflists, mountPath: /host/etc/cni/net.d}

      containers:
        - name: repair
          image: localhost/portmap-shim
          imagePullPolicy: IfNotPresent
          args: [repair, --every, 30s, --host-root, /host]
          resources:
            requests: {cpu: 5m, memory: 32Mi}
          securityContext: # as above, for the same reasons
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add: [SYS_CHROOT, NET_ADMIN, NET_RAW]
          volumeMounts:
            # Pods' namespaces are mounts in /run/netns. With propagation, repair sees
            # those of later pods, and keeps none alive that the node has let go.
            - {name: root, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # Records and pending teardowns, the locks shared with the plugin, and its log.
            - {name: data, mountPath: /host/var/lib/cni/portmap-shim}
            - {name: locks, mountPath: /host/run/portmap-shim}
            - {name: log, mountPath: /host/var/log/portmap-shim}
            # Only for --wrap: a wrapped plugin's teardown, run again, has host-local free the address.
            - {name: addresses, mountPath: /host/var/lib/cni/networks}

      volumes:
        - {name: root, hostPath: {path: /, type: Directory}}
        - {name: plugins, hostPath: {path: /opt/cni/bin, type: Directory}}
        - {name: conflists, hostPath: {path: /etc/cni/net.d, type: Directory}}
        - {name: data, hostPath: {path: /var/lib/cni/portmap-shim, type: DirectoryOrCreate}}
        - {name: locks, hostPath: {path: /run/portmap-shim, type: DirectoryOrCreate}}
        - {name: log, hostPath: {path: /var/log/portmap-shim, type: DirectoryOrCreate}}
        - {name: addresses, hostPath: {path: /var/lib/cni/networks, type: DirectoryOrCreate}}
