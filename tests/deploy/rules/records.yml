rule_files: [../../../deploy/prometheus/rules/records.yml]

tests:
  - name: two replicas hold rank 0, rank 2 has emptied its cache, and one job has no stages
    interval: 1m
    input_series:
      - {series: 'rankmem_rank_headroom_bytes{instance="a", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "30"}
      - {series: 'rankmem_rank_headroom_bytes{instance="b", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "20"}
      - {series: 'rankmem_rank_headroom_bytes{instance="a", job_id="j", rank="1", gpu_uuid="GPU-1", pp_stage="0"}', values: "40"}
      - {series: 'rankmem_rank_headroom_bytes{instance="a", job_id="j", rank="2", gpu_uuid="GPU-2", pp_stage="1"}', values: "50"}
      - {series: 'rankmem_rank_oom_eta_seconds{instance="a", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "600"}
      - {series: 'rankmem_rank_oom_eta_seconds{instance="b", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "590"}
      - {series: 'rankmem_rank_oom_eta_seconds{instance="a", job_id="j", rank="2", pp_stage="1"}', values: "120"}
      - {series: 'rankmem_rank_reserved_bytes{instance="a", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "100"}
      - {series: 'rankmem_rank_recent_peak_bytes{instance="a", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "70"}
      - {series: 'rankmem_rank_reserved_bytes{instance="b", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "100"}
      - {series: 'rankmem_rank_recent_peak_bytes{instance="b", job_id="j", rank="0", gpu_uuid="GPU-0", pp_stage="0"}', values: "70"}
      - {series: 'rankmem_rank_reserved_bytes{instance="a", job_id="j", rank="1", gpu_uuid="GPU-1", pp_stage="0"}', values: "65"}
      - {series: 'rankmem_rank_recent_peak_bytes{instance="a", job_id="j", rank="1", gpu_uuid="GPU-1", pp_stage="0"}', values: "60"}
      - {series: 'rankmem_rank_reserved_bytes{instance="a", job_id="j", rank="2", gpu_uuid="GPU-2", pp_stage="1"}', values: "10"}
      - {series: 'rankmem_rank_recent_peak_bytes{instance="a", job_id="j", rank="2", gpu_uuid="GPU-2", pp_stage="1"}', values: "45"}
      - {series: 'rankmem_rank_headroom_bytes{instance="a", job_id="flat", rank="0", gpu_uuid="GPU-9"}', values: "7"}
    promql_expr_test:
      - expr: job_id:rankmem_rank_headroom_bytes:min
        eval_time: 0s
        exp_samples:
          - {labels: 'job_id:rankmem_rank_headroom_bytes:min{job_id="j"}', value: 20}
          - {labels: 'job_id:rankmem_rank_headroom_bytes:min{job_id="flat"}', value: 7}
      - expr: job_id:rankmem_rank_oom_eta_seconds:min
        eval_time: 0s
        exp_samples:
          - {labels: 'job_id:rankmem_rank_oom_eta_seconds:min{job_id="j"}', value: 120}
      - expr: job_id:rankmem_rank_unused_bytes:sum
        eval_time: 0s
        exp_samples:
          - {labels: 'job_id:rankmem_rank_unused_bytes:sum{job_id="j"}', value: 35}
      - expr: job_id_pp_stage:rankmem_rank_recent_peak_bytes:max
        eval_time: 0s
        exp_samples:
          - {labels: 'job_id_pp_stage:rankmem_rank_recent_peak_bytes:max{job_id="j", pp_stage="0"}', value: 70}
          - {labels: 'job_id_pp_stage:rankmem_rank_recent_peak_bytes:max{job_id="j", pp_stage="1"}', value: 45}
      - expr: job_id_pp_stage:rankmem_rank_headroom_bytes:min
        eval_time: 0s
        exp_samples:
          - {labels: 'job_id_pp_stage:rankmem_rank_headroom_bytes:min{job_id="j", pp_stage="0"}', value: 20}
          - {labels: 'job_id_pp_stage:rankmem_rank_headroom_bytes:min{job_id="j", pp_stage="1"}', value: 50}
