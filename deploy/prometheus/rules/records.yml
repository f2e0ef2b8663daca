# Figures for each job and stage, so that dashboards need not read every rank. Replicas are folded before any sum.

groups:
  - name: rankmem-records
    rules:
      - record: job_id:rankmem_rank_headroom_bytes:min
        expr: min by (job_id) (rankmem_rank_headroom_bytes)

      - record: job_id:rankmem_rank_oom_eta_seconds:min
        expr: min by (job_id) (rankmem_rank_oom_eta_seconds)

      # What the allocator holds beyond the rank's peak: no one else can have it, and the job does not need it.
      - record: job_id:rankmem_rank_unused_bytes:sum
        expr: |
          sum by (job_id) (
            max by (job_id, rank, node, gpu_uuid) (
              clamp_min(rankmem_rank_reserved_bytes - rankmem_rank_recent_peak_bytes, 0)
            )
          )

      - record: job_id_pp_stage:rankmem_rank_recent_peak_bytes:max
        expr: max by (job_id, pp_stage) (rankmem_rank_recent_peak_bytes{pp_stage!=""})

      - record: job_id_pp_stage:rankmem_rank_headroom_bytes:min
        expr: min by (job_id, pp_stage) (rankmem_rank_headroom_bytes{pp_stage!=""})
