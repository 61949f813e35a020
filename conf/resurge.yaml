# Resurge's config, read from --config, else $RESURGE_CONFIG, else /etc/resurge/resurge.yaml.
# Every value below is the default. Durations take a unit: 500ms, 30s, 10m, 2h or 1d.
# Jobs read this file too, so it must be the same on every host and readable by all.

# enforce: drain faulty nodes, refuse jobs on them, and ask their jobs to leave.
# observe: only log what would be done. With no config file at all, the mode is observe.
mode: enforce

slurm:
  # The folder of squeue and its kin. Empty: search PATH, /usr/local/bin and /usr/bin.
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
  # Fewer GPUs than this is a fault. So is fewer than were seen earlier since the last boot.
  gpus: 0
  # /dev/kmsg, or a text file that holds this boot's kernel messages and no older ones.
  # Here and in run_dir, {node} stands for the node's name.
  kernel_log: /dev/kmsg
  # The node's open faults and its notices to jobs. Jobs must be able to see this folder.
  run_dir: /run/resurge
  # How long NVML may take to answer. After that the GPUs count as unchecked, not as faulty.
  probe_timeout: 10s
  # How often the agent reads the GPUs. It follows the kernel log all the time.
  check_interval: 30s

# A false alarm must not drain the cluster. Past either limit a faulty node stays in service,
# and says so in its log.
breaker:
  # At most this many drains within the window.
  max_drains: 8
  window: 10m
  # At most this share of all nodes drained by Resurge at once. One is always allowed.
  max_share: 0.25

controller:
  # Set this to true once `resurge controller` runs. Until then each job brings itself back.
  enabled: false
  # The SQLite file of the cluster's events. Keep it on a local disk.
  ledger: /var/lib/resurge/ledger.db
  # How often the controller asks Slurm for its jobs and nodes.
  poll_interval: 2s

checkpoint:
  # How long one GPU, with its share of the node and the network, runs between two failures on
  # this cluster. A Checkpointer with every="auto" works out its interval from this.
  gpu_hours_between_failures: 150000
