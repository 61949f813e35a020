# Prometheus's alert rules. Where a comment names a key of resurge.yaml, the threshold is that key's
# default, so change both together. prometheus.yml sets the labels `node` and `resurge_docs`.
groups:
  - name: resurge-gpus
    rules:
      # gpus.max_temperature and gpus.patience
      - alert: GpuTooHot
        expr: DCGM_FI_DEV_GPU_TEMP > 85
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is at {{ $value }} C"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/hot-gpu.md"

      # gpus.max_power_percent and gpus.patience
      - alert: GpuPowerTooHigh
        expr: 100 * DCGM_FI_DEV_POWER_USAGE / (DCGM_FI_DEV_ENFORCED_POWER_LIMIT > 0) > 110
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} draws {{ $value | humanize }}% of its power limit"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/hot-gpu.md"

      # The GPU is throttled, or it spins while it waits for another rank.
      - alert: GpuPowerTooLow
        expr: |
          100 * DCGM_FI_DEV_POWER_USAGE / DCGM_FI_DEV_ENFORCED_POWER_LIMIT < 25
          and DCGM_FI_DEV_GPU_UTIL > 90
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is busy, but draws {{ $value | humanize }}% of its power limit"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/hot-gpu.md"

      # gpus.max_uncorrectable_errors
      - alert: GpuDoubleBitError
        expr: DCGM_FI_DEV_ECC_DBE_VOL_TOTAL > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} has had a double-bit ECC error"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/ecc-errors.md"

      # gpus.max_corrected_errors_an_hour
      - alert: GpuSingleBitErrors
        expr: increase(DCGM_FI_DEV_ECC_SBE_VOL_TOTAL[1h]) > 1000
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} corrects {{ $value | humanize }} ECC errors an hour"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/ecc-errors.md"

      # DCGM shows only the latest XID's number, so it misses a repeat. The agent counts.
      - alert: GpuNewXid
        expr: |
          DCGM_FI_DEV_XID_ERRORS > 0
            unless DCGM_FI_DEV_XID_ERRORS == DCGM_FI_DEV_XID_ERRORS offset 10m
          or resurge_node_xids_total
            unless resurge_node_xids_total == resurge_node_xids_total offset 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has logged XID {{ or $labels.xid $value }}"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/gpu-off-the-bus.md"

      # gpus.max_nvlink_recoveries_an_hour
      - alert: GpuNvlinkRecoveries
        expr: increase(DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL[1h]) > 10
        labels: {severity: critical}
        annotations:
          summary: "The NVLinks of GPU {{ $labels.gpu }} of {{ $labels.node }} keep dropping"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/nvlink.md"

      # gpus.max_nvlink_crc_errors_an_hour
      - alert: GpuNvlinkCrcErrors
        expr: |
          increase(DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL[1h]) > 360000
          or increase(DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL[1h]) > 360000
        labels: {severity: warning}
        annotations:
          summary: "The NVLinks of GPU {{ $labels.gpu }} of {{ $labels.node }} have many CRC errors"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/nvlink.md"

      # A GPU with no job holds no memory, and is left out.
      - alert: GpuUnderused
        expr: avg_over_time(DCGM_FI_DEV_GPU_UTIL[10m]) < 70 and DCGM_FI_DEV_FB_USED > 1024
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} holds a job, but is {{ $value | humanize }}% busy"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/straggler.md"

      - alert: GpuMemoryBound
        expr: avg_over_time(DCGM_FI_DEV_MEM_COPY_UTIL[10m]) > 95
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The memory of GPU {{ $labels.gpu }} of {{ $labels.node }} is {{ $value | humanize }}% busy"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/mfu-falling.md"

  - name: resurge-runs
    rules:
      # report.mfu_target_percent
      - alert: RunMfuLow
        expr: max by (run, user) (resurge_run_mfu_ratio) < 0.60
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Run {{ $labels.run }} of {{ $labels.user }} has an MFU of {{ $value | humanizePercentage }}"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/mfu-falling.md"

      - alert: RunWithoutCheckpoint
        expr: max by (run, user) (resurge_run_checkpoint_age_seconds) > 7200
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} of {{ $labels.user }} has not saved for {{ $value | humanizeDuration }}"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/no-checkpoint.md"

  - name: resurge-objectives
    rules:
      # report.mfu_target_percent
      - alert: MfuBelowTarget
        expr: max(resurge_mfu_ratio) < 0.60
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The cluster's MFU over 7 days is {{ $value | humanizePercentage }}"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/mfu-falling.md"

      # report.mfu_alert_percent
      - alert: MfuObjectiveMissed
        expr: max(resurge_mfu_ratio) < 0.50
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The cluster's MFU over 7 days is {{ $value | humanizePercentage }}"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/mfu-falling.md"

      # report.unattended_alert_percent
      - alert: UnattendedObjectiveMissed
        expr: max(resurge_unattended_ratio) < 0.85
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over 7 days, {{ $value | humanizePercentage }} of runs ended without a person's help"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/slow-recovery.md"

      # report.recovery_alert
      - alert: RecoveryObjectiveMissed
        expr: max(resurge_recovery_p95_seconds) > 3600
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "P95 of the time to recover over 7 days is {{ $value | humanizeDuration }}"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/slow-recovery.md"

  - name: resurge-itself
    rules:
      - alert: BreakerTripped
        expr: resurge_node_breaker_tripped == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} is faulty, but the breaker keeps it in service"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/breaker-tripped.md"

      # A drained node can be in its deep checks for hours.
      - alert: AgentSilent
        expr: |
          up{job="resurge-agent"} == 0
          or (time() - resurge_agent_last_check_timestamp_seconds > 300 unless resurge_node_drained == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent of {{ $labels.node }} is down, or finishes no check"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/silent-daemon.md"

      - alert: AgentConfigBroken
        expr: resurge_agent_config_broken == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent of {{ $labels.node }} cannot read its config, and still uses the old one"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/silent-daemon.md"

      - alert: ControllerSilent
        expr: |
          up{job="resurge-controller"} == 0
          or time() - resurge_controller_last_pass_timestamp_seconds > 120
          or absent(up{job="resurge-controller"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A controller is down, or finishes no pass"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/silent-daemon.md"

      - alert: ControllerInTrouble
        expr: resurge_trouble == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The controller has trouble with its {{ $labels.part }}"
          runbook_url: "{{ $externalLabels.resurge_docs }}docs/runbooks/silent-daemon.md"
