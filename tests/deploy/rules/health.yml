rule_files: [../../../deploy/prometheus/rules/health.yml]
evaluation_interval: 30s

tests:
  - name: a restart is no alert, one collector down is a warning, and all down is critical
    interval: 1m
    input_series:
      - {series: 'up{job="rankmem", instance="a"}', values: 1 0 1 0x10}
      - {series: 'up{job="rankmem", instance="b"}', values: 1x6 0x6}
      - {series: 'up{job="node", instance="c"}', values: 1x13}
      - {series: 'up{job="node", instance="d"}', values: 0x13}
    alert_rule_test:
      - {eval_time: 90s, alertname: RankmemCollectorDown, exp_alerts: []}
      - eval_time: 6m
        alertname: RankmemCollectorDown
        exp_alerts:
          - exp_labels: {job: rankmem, instance: a, severity: warning}
            exp_annotations:
              summary: Collector a cannot be scraped, though another can.
              runbook: docs/runbook.md#rankmemcollectordown
      - eval_time: 10m
        alertname: RankmemCollectorDown
        exp_alerts: &none
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No collector can be scraped, so Prometheus sees no job.
              runbook: docs/runbook.md#rankmemcollectordown

  - name: no target at all is critical too
    alert_rule_test:
      - {eval_time: 3m, alertname: RankmemCollectorDown, exp_alerts: *none}

  - name: a node is silent only when no replica hears it
    interval: 1m
    input_series:
      - {series: 'rankmem_node_sample_age_seconds{instance="a", node="gone"}', values: 0+60x5}
      - {series: 'rankmem_node_sample_age_seconds{instance="b", node="gone"}', values: 0+60x5}
      - {series: 'rankmem_node_sample_age_seconds{instance="a", node="heard"}', values: 0+60x5}
      - {series: 'rankmem_node_sample_age_seconds{instance="b", node="heard"}', values: 1x5}
    alert_rule_test:
      - {eval_time: 3m, alertname: RankmemNodeSilent, exp_alerts: []}
      - eval_time: 5m
        alertname: RankmemNodeSilent
        exp_alerts:
          - exp_labels: {node: gone, severity: warning}
            exp_annotations:
              summary: Node gone has sent nothing for 5m 0s.
              runbook: docs/runbook.md#rankmemnodesilent

  - name: NVML that keeps getting stuck or stays failed fires; a hiccup, a late driver and no driver do not
    interval: 30s
    input_series:
      - {series: 'rankmem_node_nvml_state{instance="a", node="hung", state="stuck"}', values: 1 1 0 1 1 0 1 1 0 1 1 0 1}
      - {series: 'rankmem_node_nvml_state{instance="b", node="hung", state="stuck"}', values: 1 1 0 1 1 0 1 1 0 1 1 0 1}
      - {series: 'rankmem_node_nvml_state{instance="a", node="hiccup", state="stuck"}', values: 0x4 1 0x6}
      - {series: 'rankmem_node_nvml_state{instance="a", node="broken", state="failed"}', values: 1x12}
      - {series: 'rankmem_node_nvml_state{instance="a", node="late", state="failed"}', values: 1x8 0x3}
      - {series: 'rankmem_node_nvml_state{instance="a", node="login", state="absent"}', values: 1x12}
    alert_rule_test:
      - eval_time: 3m
        alertname: RankmemNvmlStuck
        exp_alerts:
          - exp_labels: {node: hung, severity: warning}
            exp_annotations:
              summary: A call into the NVIDIA driver on hung has not returned.
              runbook: docs/runbook.md#rankmemnvmlstuck
      - {eval_time: 4m, alertname: RankmemNvmlFailed, exp_alerts: []}
      - eval_time: 6m
        alertname: RankmemNvmlFailed
        exp_alerts:
          - exp_labels: {node: broken, severity: warning}
            exp_annotations:
              summary: NVML on broken is installed but does not work.
              runbook: docs/runbook.md#rankmemnvmlfailed

  - name: a paused node pages no one, even if its driver was stuck or failed until the pause
    interval: 30s
    input_series:
      - {series: 'up{job="rankmem", instance="a"}', values: 1x40}
      - {series: 'rankmem_node_sample_age_seconds{instance="a", node="reset"}', values: 1x40}
      - {series: 'rankmem_node_nvml_state{instance="a", node="reset", state="stuck"}', values: 1x4 0x35}
      - {series: 'rankmem_node_nvml_state{instance="a", node="reset", state="paused"}', values: 0x4 1x35}
      - {series: 'rankmem_node_nvml_state{instance="a", node="upgrade", state="failed"}', values: 1x8 0x31}
      - {series: 'rankmem_node_nvml_state{instance="a", node="upgrade", state="paused"}', values: 0x8 1x31}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}

  - name: a paused node may be rebooted, but not stay away
    interval: 1m
    input_series:
      - {series: 'rankmem_node_sample_age_seconds{instance="a", node="away"}', values: 1x4 60+60x70}
      - {series: 'rankmem_node_nvml_state{instance="a", node="away", state="paused"}', values: 1x4 stale}
    alert_rule_test:
      - {eval_time: 30m, alertname: RankmemNodeSilent, exp_alerts: []}
    promql_expr_test:
      - expr: count(ALERTS{alertname="RankmemNodeSilent", alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a GPU that stays lost fires, and one that is being reset does not
    interval: 1m
    input_series:
      - {series: 'rankmem_node_lost_gpus{instance="a", node="broken"}', values: 2x8}
      - {series: 'rankmem_node_lost_gpus{instance="a", node="reset"}', values: 1x2 0x5}
    alert_rule_test:
      - eval_time: 6m
        alertname: RankmemGpuLost
        exp_alerts:
          - exp_labels: {node: broken, severity: warning}
            exp_annotations:
              summary: The driver on broken cannot read 2 of its GPUs.
              runbook: docs/runbook.md#rankmemgpulost

  - name: pushes that keep failing fire, and one failure does not
    interval: 10s
    input_series:
      - {series: 'rankmem_collector_push_failures_total{instance="a"}', values: 0+1x30}
      - {series: 'rankmem_collector_push_failures_total{instance="b"}', values: 0x15 1x15}
    alert_rule_test:
      - eval_time: 3m
        alertname: RankmemPushesFailing
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Collector a cannot push to an Alertmanager, so jobs' alerts may page no one.
              runbook: docs/runbook.md#rankmempushesfailing

  - name: history that stays unwritable fires, and a disk that was full for a while does not
    interval: 1m
    input_series:
      - {series: 'rankmem_history_writable{instance="a"}', values: 0x16}
      - {series: 'rankmem_history_writable{instance="b"}', values: 1x9 0x6}
    alert_rule_test:
      - eval_time: 16m
        alertname: RankmemHistoryUnwritable
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Collector a cannot store finished jobs.
              runbook: docs/runbook.md#rankmemhistoryunwritable
