# Resurge's config, read from --config, else $RESURGE_CONFIG, else /etc/resurge/resurge.yaml.
# Every value below is the default. A duration is such as 30s, 1h30m, 2d, or Slurm's 1-12:00:00.
# Jobs read this file too, so it must be the same on every host and readable by all.
# What differs between nodes goes under `nodes`, at the end.

# With enforce, Resurge drains faulty nodes, refuses jobs on them, evicts their jobs, and returns
# them to service. With observe, the mode when there is no file, it only records what it would do.
mode: enforce

slurm:
  # How all jobs and nodes are listed: by Slurm's commands, or by a pyslurm built for this release.
  backend: commands
  # The directory of Slurm's commands. Empty: search PATH, /usr/local/bin and /usr/bin.
  # Hooks get no PATH from Slurm, so set this if Slurm lives anywhere else.
  bin_dir: ""
  # slurm.conf. Empty: $SLURM_CONF, else Slurm's own default.
  conf: ""
  # How long one Slurm command may take.
  timeout: 20s

node:
  # This node's name in Slurm. Empty: $SLURMD_NODENAME, else the short host name.
  name: ""
  # The address at which a job's other nodes reach this one, and the only one that the launcher
  # listens on. Empty: they use the host name, and the launcher listens on all addresses.
  address: ""
  # Fewer GPUs than this is a fault. So is fewer than Slurm hands out, or than were seen since boot.
  gpus: 0
  # /dev/kmsg, or a text file in the format of dmesg, journalctl or syslog that no user can log to.
  # In every path of a node, {node} stands for its name.
  kernel_log: /dev/kmsg
  # Change these two only for a container that has the host's under other paths.
  boot_id: /proc/sys/kernel/random/boot_id
  sysfs: /sys
  # Holds the node's state and its requests to jobs to exit. Jobs must be able to read it.
  run_dir: /run/resurge
  # Holds the baseline, the journal and support bundles. On diskless nodes, choose a shared one.
  state_dir: /var/lib/resurge/{node}
  # How long a driver or a mount may take to answer. After that it counts as unchecked.
  # NVIDIA's driver gets at least 4 s for each GPU, up to 40 s.
  probe_timeout: 10s
  # How often the agent takes all readings. It follows the kernel log all the time.
  check_interval: 30s
  # For this long after a boot, links, mounts and drivers that are not up yet only warn.
  boot_grace: 5m
  # What to ignore, as `resurge check` names it: a subject, a check, or both with a space between.
  # For example: [port mlx5_2/1, leftover memory]
  ignore: []

kernel:
  # Your own action for an XID or an SXid, such as {63: reset_later, 119: reboot}.
  # docs/health.md lists the actions.
  xids: {}
  sxids: {}
  # An application's XID drains a node once this many users hit it on one GPU in the window.
  application_users: 3
  application_window: 1d

gpus:
  # How Slurm numbers them: by bus with AutoDetect in gres.conf, by device_file with File= alone.
  # With either, a fault also concerns the job that would hold that GPU by the other order.
  numbering: either
  # How long these must last to be a fault: heat, power, a slowdown, a link or fabric that is down
  # or slow, leftover memory, and a driver that fails or does not answer.
  patience: 2m
  # A GPU that stays hotter than this is faulty.
  max_temperature: 85
  # The highest power draw, as a percentage of the GPU's own power limit.
  max_power_percent: 110
  # Uncorrectable ECC errors since the driver was loaded or the GPU was reset.
  max_uncorrectable_errors: 0
  # Corrected ECC errors and retired pages in one GPU's memory.
  max_corrected_errors_an_hour: 1000
  max_retired_pages: 59
  # Summed over all of a GPU's NVLinks.
  max_nvlink_recoveries_an_hour: 10
  max_nvlink_crc_errors_an_hour: 360000
  # Packets that its PCIe link had to send again.
  max_pcie_replays_an_hour: 5000
  # Memory in use on a GPU that has no job and no process.
  max_leftover_mib: 1024
  # How long the epilog waits for a job's leftover processes to die, once it has killed them.
  leftover_patience: 30s

# InfiniBand and RoCE. Each port must keep the state and the rate that it has had before.
infiniband:
  # Fewer active InfiniBand, RoCE, EFA and Slingshot ports than this is a fault too.
  ports: 0
  # How long a port may be down or slow.
  patience: 30s
  # Limits on each port's counters.
  max_link_drops_an_hour: 2
  max_errors_an_hour: 1000

file_systems:
  # The mount points of the file systems that jobs write checkpoints to.
  mounts: []
  # How long a mount may hang before that is a fault.
  patience: 2m
  # The limit on used blocks or inodes. A shared file system that is fuller only warns.
  max_used_percent: 98

# DCGM's diagnostics run only where it is installed. Level 0 turns one off.
dcgm:
  # Commands are searched for in /usr/local/sbin, /usr/local/bin, /usr/sbin and /usr/bin.
  command: dcgmi
  # The level that the epilog runs on a failed job's GPUs: 0 or 1.
  level_after_failed_job: 1
  # The level that a drained, empty node must pass to return to service: 0 to 4.
  level_before_return: 3

# Your own checks, run as root and without a shell. Exit code 0 is healthy, 1 a warning, 2 a fault,
# and any other "could not check". The first line of output is the reason.
scripts:
  # These run in every check, the prolog's too.
  quick: []
  # These run in every check but the prolog's.
  periodic: []
  # These run before a drained node returns to service.
  deep: []
  # How long a quick or periodic script may take.
  timeout: 20s

# How the agent remediates a node that Resurge has drained, and returns it to service.
recovery:
  # false leaves every return to an admin.
  enabled: true
  # The remedies, each applied only to an empty node. {gpu} stands for the GPU's PCI address.
  cap: false
  cap_command: nvidia-smi --id={gpu} --lock-gpu-clocks=0,1200
  reset: false
  reset_command: nvidia-smi --id={gpu} --gpu-reset
  # This needs RebootProgram in slurm.conf.
  reboot: false
  # How long the readings must be healthy before the deep checks.
  calm: 2m
  # How long each deep check may take.
  deep_timeout: 3h
  # A fault this soon after a return counts as the next in a row, and so does a failed deep check.
  probation: 1d
  # After this many faults in a row, the node stays out until an admin resumes it.
  max_faults: 3

# The tests of idle nodes, and `resurge burn-in`. Restart the controller after a change.
node_tests:
  # A Python on the nodes that has PyTorch and this release of Resurge, or a script that runs one.
  # Root runs it, so no user may be able to change it. Empty: Resurge's own.
  python: ""
  # Where PyTorch sees no GPU, a test could not check the node. true judges the CPU instead.
  accept_cpu: false
  # With true, the controller tests idle nodes that have GPUs, by jobs that give way to all others.
  when_idle: false
  # How often each node is tested.
  interval: 3d
  # How long Slurm gets to give an idle node to a waiting job first. Keep it over bf_interval.
  idle_for: 2m
  # At most this share of the nodes with GPUs is under test at once. One test is always allowed.
  max_share: 0.05
  # The time limit of a test's job. DCGM gets half of it.
  time_limit: 15m
  # DCGM's level in a test of an idle node: 0 to 4. A burn-in has dcgm.level_before_return.
  dcgm_level: 2
  # For the tests' jobs, such as a preemptible partition or QOS. Only that partition's nodes are
  # tested. Empty: each node's partition with the lowest PriorityTier, and root's defaults.
  partition: ""
  qos: ""
  account: ""

# A false alarm must not drain the cluster. Past either limit a faulty node stays in service,
# and says so in its log.
breaker:
  # At most this many drains within the window.
  max_drains: 8
  window: 10m
  # At most this share of any partition drained by Resurge at once. One is always allowed.
  max_share: 0.25
  # A job is held once this many of its attempts have each led to a drain within this window.
  # A very large job is allowed more, in line with checkpoint.gpu_hours_between_failures.
  drains_to_hold_a_job: 3
  job_window: 1h

controller:
  # Set this to true once `resurge controller` runs. Until then each job resubmits itself.
  enabled: false
  # The SQLite file of the cluster's events. Keep it on a local disk.
  # Empty: /var/lib/resurge/ledger.db for root, and ~/.local/state/resurge/ledger.db for others.
  ledger: ""
  # The ledger drops events that are older, and the oldest beyond this number. Each takes 500 bytes.
  retention: 400d
  max_events: 5000000
  # How often the controller asks Slurm for its jobs and nodes; less often while Slurm is slow.
  poll_interval: 2s
  # How often it copies the events of running jobs into the ledger, for metrics and reports.
  follow_interval: 5m
  # A node that is drained or goes down this soon after a job's end counts as its cause.
  # Keep it under Slurm's MinJobAge.
  late_fault_window: 3m
  # The partitions whose jobs the controller resubmits. Empty: all.
  partitions: []
  # Batch jobs in these partitions are resubmitted without Resurge's commands or --comment=resurge.
  opt_in_partitions: []
  # A run is not resubmitted more often than this, or longer after its first start.
  # Empty or UNLIMITED: no limit.
  max_comebacks:
  max_run_time:
  # For a job resubmitted after a node's fault: this much more priority, as a negative --nice;
  # a QOS, such as one that preempts others; and a reservation with Flags=FLEX that holds spare nodes.
  priority_boost: 0
  recovery_qos: ""
  spare_reservation: ""

# Optional, 6.2 or later. It carries the nodes' events to the ledger, and lets a controller stand by.
redis:
  # Such as redis://host:6379, unix:///run/redis.sock, or with TLS
  # rediss://user@host:6379?ssl_ca_certs=/etc/ca.pem&ssl_certfile=...&ssl_keyfile=...
  url: ""
  # A file with the password, which only root can read. Every user can read a password in the URL.
  password_file: ""
  # The prefix of all keys. Clusters that share a Redis need one each.
  prefix: resurge
  # How long a leader may be silent before a standby takes over.
  lease: 10s
  # About this many events stay in the stream.
  max_events: 100000

# For Prometheus, at /metrics. A daemon reads this section and the next two only as it starts.
metrics:
  # The address to listen on. Other hosts need 0.0.0.0, and then anyone there can read the metrics.
  host: 127.0.0.1
  # 0 is off. conf/prometheus.yml expects 9480 and 9481.
  agent_port: 0
  controller_port: 0

# The controller's receiver for Alertmanager, at /alerts. It passes them on to metrics.agent_port.
alerts:
  # A root-only file with a token, the same on the controller's host and on each node. Empty: off.
  token_file: ""
  # Where the receiver listens.
  host: 127.0.0.1
  port: 9482
  # What an alert does to its node: check, drain or cap. Others do nothing.
  # For example: {GpuTooHot: cap, GpuDoubleBitError: drain, GpuNewXid: check}
  actions: {}

notify:
  # A file that only root can read, with one apprise URL on each line. Empty: off.
  urls_file: ""
  # A message is sent after this long with no new event, and after five times this at the latest.
  wait: 1m

checkpoint:
  # How long one GPU, with its share of the node and the network, runs between two failures on
  # this cluster. A Checkpointer with every="auto" works out its interval from this.
  gpu_hours_between_failures: 150000

retry:
  # After a failure of the network or of storage, the wait is a quarter to a half of the time that
  # the outage has lasted, within these bounds. `resurge run --retry` overrides this section.
  first_delay: 1s
  max_delay: 15m
  # After this long without progress a batch job gives its nodes back, and waits in the queue.
  wait_in_place: 5m
  # After this long without progress the run stops. A wait for free nodes does not count.
  give_up_after: 6h
  # The most restarts for one cause with no newer checkpoint, after crashes, hangs and node faults.
  max_without_progress: 3
  # Where Resurge sees no checkpoints, an attempt that ran this long counts as progress.
  long_attempt: 20m

report:
  # The three objectives: MFU, runs that end without a person's help, and P95 of the time to recover.
  # The alert rules repeat the alert values, so change them there too.
  mfu_target_percent: 60
  mfu_alert_percent: 50
  unattended_target_percent: 95
  unattended_alert_percent: 85
  recovery_target: 15m
  recovery_alert: 60m
  # Empty: costs are in GPU-hours alone.
  price_per_gpu_hour:
  # The currency of that price, as reports show it.
  currency: USD
  # What a person would take to notice a failure and resubmit. It is an assumption, and shown as one.
  manual_recovery: 45m

# For mixed hardware: other values for the nodes in a Slurm host list. Of two that name a node,
# the later wins. For example:
#   gpu[01-16]:
#     node.gpus: 8
#     infiniband.ports: 4
#   gpu07,new[1-4]:
#     mode: observe
nodes:
