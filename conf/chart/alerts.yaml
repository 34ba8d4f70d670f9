# Prometheus alert rules for portmap-shim-agent. Each runbook_url is a section of the manual.
groups:
  - name: portmap-shim
    rules:
      - alert: PortmapShimTeardownPending
        expr: portmap_shim_oldest_pending_teardown_seconds > 600
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A deleted pod's rules cannot be removed.
          description: A teardown on {{ $labels.instance }} has been pending for {{ $value | humanizeDuration }}.
          runbook_url: docs/troubleshooting.md#portmapshimteardownpending

      # Here and below, the window bridges a brief recovery. It is shorter than "for", so one bad scrape is no alert.
      - alert: PortmapShimErrorFinding
        expr: max without (severity) (max_over_time(portmap_shim_findings{severity="error"}[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Something on a node keeps host ports from working.
          description: doctor keeps finding {{ $labels.code }} on {{ $labels.instance }}.
          runbook_url: docs/troubleshooting.md#portmapshimerrorfinding

      - alert: PortmapShimPortsMissing
        expr: sum without (state, store) (max_over_time(portmap_shim_mappings{state="missing"}[110s])) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Host ports of running pods are dead.
          description: The rules for {{ $value }} host ports on {{ $labels.instance }} are missing, or keep being removed.
          runbook_url: docs/troubleshooting.md#portmapshimportsmissing

      - alert: PortmapShimPortsShadowed
        expr: sum without (state, store) (portmap_shim_mappings{state="shadowed"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Host ports reach another pod than the one that asked for them.
          description: Another pod's rules take {{ $value }} host ports on {{ $labels.instance }}.
          runbook_url: docs/troubleshooting.md#portmapshimportsshadowed

      - alert: PortmapShimNodeNotProtected
        expr: portmap_shim_installed == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The runtime does not use portmap-shim.
          description: portmap-shim is not installed on {{ $labels.instance }}.
          runbook_url: docs/troubleshooting.md#portmapshimnodenotprotected

      # One failure that the runtime's retry gets past leaves the window before "for" has passed.
      - alert: PortmapShimAddsFailing
        expr: sum without (verb, outcome) (increase(portmap_shim_operations_total{verb="ADD", outcome="failure"}[5m])) > 0
        for: 6m
        labels:
          severity: critical
        annotations:
          summary: Pods cannot start.
          description: ADD keeps failing on {{ $labels.instance }} with {{ $labels.cause }}.
          runbook_url: docs/troubleshooting.md#portmapshimaddsfailing

      - alert: PortmapShimBackingOff
        expr: max_over_time(portmap_shim_backing_off[2m]) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Another program keeps undoing the agent's work.
          description: Something on {{ $labels.instance }} undoes each {{ $labels.work }} at once.
          runbook_url: docs/troubleshooting.md#portmapshimbackingoff

      # A target is the agent's if its job says so, or if it has answered as one in the last day.
      - alert: PortmapShimAgentAbsent
        expr: |
          up{job=~".*portmap-shim.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(portmap_shim_build_info[1d]))
          or absent(portmap_shim_build_info)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Nothing repairs or reports on the host ports.
          description: No agent answers on {{ or $labels.instance "any node" }}.
          runbook_url: docs/troubleshooting.md#portmapshimagentabsent
