# For `promtool test rules`. In each test node a is in trouble, and node b only briefly or not at all.
rule_files: [../../../conf/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a pending teardown gets old
    interval: 1m
    input_series:
      - {series: 'portmap_shim_oldest_pending_teardown_seconds{instance="a"}', values: 0+60x20}
      - {series: 'portmap_shim_oldest_pending_teardown_seconds{instance="b"}', values: 0+60x9 0x10}
    alert_rule_test:
      - {alertname: PortmapShimTeardownPending, eval_time: 10m}
      - alertname: PortmapShimTeardownPending
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A deleted pod's rules cannot be removed.
              description: A teardown on a has been pending for 12m 0s.
              runbook_url: docs/troubleshooting.md#portmapshimteardownpending

  - name: ports stay missing
    interval: 1m
    input_series:
      - {series: 'portmap_shim_mappings{instance="a", state="missing", store="iptables-nft"}', values: 0 2x5}
      - {series: 'portmap_shim_mappings{instance="a", state="missing", store="nftables"}', values: 0 1x5}
      - {series: 'portmap_shim_mappings{instance="b", state="missing", store="nftables"}', values: 0 9 0 0 9 0}
      - {series: 'portmap_shim_mappings{instance="b", state="live", store="nftables"}', values: 9x6}
    alert_rule_test:
      - {alertname: PortmapShimPortsMissing, eval_time: 2m}
      - {alertname: PortmapShimPortsShadowed, eval_time: 6m}
      - alertname: PortmapShimPortsMissing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Host ports of running pods are dead.
              description: The rules for 3 host ports on a are missing, or keep being removed.
              runbook_url: docs/troubleshooting.md#portmapshimportsmissing

  - name: ports are missing at most scrapes, and back at some
    interval: 30s
    input_series:
      - {series: 'portmap_shim_mappings{instance="a", state="missing", store="nftables"}', values: 2 2 0 2 0 0 2 2 0 2 0 2 0}
    alert_rule_test:
      - &stillMissing
        alertname: PortmapShimPortsMissing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Host ports of running pods are dead.
              description: The rules for 2 host ports on a are missing, or keep being removed.
              runbook_url: docs/troubleshooting.md#portmapshimportsmissing
      - {<<: *stillMissing, eval_time: 4m}
      - {<<: *stillMissing, eval_time: 5m}
      - {<<: *stillMissing, eval_time: 6m}

  - name: an error finding lasts, with a gap
    interval: 1m
    input_series:
      - {series: 'portmap_shim_findings{instance="a", code="forward-drop", severity="error"}', values: 1 1 stale 1x5}
      - {series: 'portmap_shim_findings{instance="b", code="missing-rules", severity="error"}', values: 1 stale}
      - {series: 'portmap_shim_findings{instance="b", code="outdated", severity="warning"}', values: 1x9}
    alert_rule_test:
      - {alertname: PortmapShimErrorFinding, eval_time: 4m}
      - alertname: PortmapShimErrorFinding
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, code: forward-drop, severity: critical}
            exp_annotations:
              summary: Something on a node keeps host ports from working.
              description: doctor keeps finding forward-drop on a.
              runbook_url: docs/troubleshooting.md#portmapshimerrorfinding

  - name: ports stay shadowed
    interval: 1m
    input_series:
      - {series: 'portmap_shim_mappings{instance="a", state="shadowed", store="iptables-legacy"}', values: 2x9}
      - {series: 'portmap_shim_mappings{instance="b", state="shadowed", store="iptables-legacy"}', values: 1x3 0x5}
    alert_rule_test:
      - {alertname: PortmapShimPortsShadowed, eval_time: 4m}
      - alertname: PortmapShimPortsShadowed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Host ports reach another pod than the one that asked for them.
              description: Another pod's rules take 2 host ports on a.
              runbook_url: docs/troubleshooting.md#portmapshimportsshadowed

  - name: a node is not protected, and a new one waits for its conflist
    interval: 1m
    input_series:
      - {series: 'portmap_shim_installed{instance="a"}', values: 0x15}
      - {series: 'portmap_shim_installed{instance="b"}', values: 0x5 1x9}
    alert_rule_test:
      - {alertname: PortmapShimNodeNotProtected, eval_time: 9m}
      - alertname: PortmapShimNodeNotProtected
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The runtime does not use portmap-shim.
              description: portmap-shim is not installed on a.
              runbook_url: docs/troubleshooting.md#portmapshimnodenotprotected

  - name: ADDs keep failing, and one fails once
    interval: 1m
    input_series:
      - {series: 'portmap_shim_operations_total{instance="a", verb="ADD", outcome="failure", cause="binary-broken"}', values: 0+4x8 32x12}
      - {series: 'portmap_shim_operations_total{instance="b", verb="ADD", outcome="failure", cause="lock-timeout"}', values: 0 1x20}
      - {series: 'portmap_shim_operations_total{instance="b", verb="ADD", outcome="success"}', values: 0+4x20}
      - {series: 'portmap_shim_operations_total{instance="b", verb="DEL", outcome="failure", cause="unknown"}', values: 0+4x20}
    alert_rule_test:
      - {alertname: PortmapShimAddsFailing, eval_time: 6m}
      - alertname: PortmapShimAddsFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: a, cause: binary-broken, severity: critical}
            exp_annotations:
              summary: Pods cannot start.
              description: ADD keeps failing on a with binary-broken.
              runbook_url: docs/troubleshooting.md#portmapshimaddsfailing
      - {alertname: PortmapShimAddsFailing, eval_time: 15m}

  - name: a fight goes on
    interval: 1m
    input_series:
      - {series: 'portmap_shim_backing_off{instance="a", work="install"}', values: 1 1 0 1 1 0 1}
      - {series: 'portmap_shim_backing_off{instance="b", work="repair"}', values: 1 0x6}
    alert_rule_test:
      - {alertname: PortmapShimBackingOff, eval_time: 4m}
      - alertname: PortmapShimBackingOff
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, work: install, severity: warning}
            exp_annotations:
              summary: Another program keeps undoing the agent's work.
              description: Something on a undoes each install at once.
              runbook_url: docs/troubleshooting.md#portmapshimbackingoff

  - name: one agent stops under any job's name, one never answers, and another program is down
    interval: 1m
    input_series:
      - {series: 'up{job="cni", instance="a"}', values: 1 0x20}
      - {series: 'portmap_shim_build_info{job="cni", instance="a", version="v1.0.0"}', values: 1 stale}
      - {series: 'up{job="cni", instance="b"}', values: 1x21}
      - {series: 'portmap_shim_build_info{job="cni", instance="b", version="v1.0.0"}', values: 1x21}
      - {series: 'up{job="portmap-shim", instance="c"}', values: _ 0x20}
      - {series: 'up{job="database", instance="b"}', values: 0x21}
    alert_rule_test:
      - {alertname: PortmapShimAgentAbsent, eval_time: 10m}
      - alertname: PortmapShimAgentAbsent
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: cni, instance: a, severity: warning}
            exp_annotations:
              summary: Nothing repairs or reports on the host ports.
              description: No agent answers on a.
              runbook_url: docs/troubleshooting.md#portmapshimagentabsent
          - exp_labels: {job: portmap-shim, instance: c, severity: warning}
            exp_annotations:
              summary: Nothing repairs or reports on the host ports.
              description: No agent answers on c.
              runbook_url: docs/troubleshooting.md#portmapshimagentabsent

  - name: no agent is scraped at all
    interval: 1m
    input_series:
      - {series: 'up{job="database", instance="b"}', values: 1x12}
    alert_rule_test:
      - alertname: PortmapShimAgentAbsent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Nothing repairs or reports on the host ports.
              description: No agent answers on any node.
              runbook_url: docs/troubleshooting.md#portmapshimagentabsent
