# Merge this into your prometheus.yml. The rules and the dashboard rely on the names of the two
# resurge jobs, and on the label `node`, which must be the node's name in Slurm.
global:
  scrape_interval: 30s
  evaluation_interval: 30s
  external_labels:
    # What goes before docs/runbooks/ in each alert's link: the address of your copy, with a final /.
    resurge_docs: ""

rule_files: [alert-rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: resurge-controller
    static_configs:
      - targets: ["127.0.0.1:9481"] # and the standby

  - job_name: resurge-agent
    static_configs:
      - targets: ["n1:9480", "n2:9480"]
    relabel_configs: &node_from_host
      - source_labels: [__address__]
        regex: "([^.:]+).*"
        target_label: node

  - job_name: dcgm
    static_configs:
      - targets: ["n1:9400", "n2:9400"]
    relabel_configs: *node_from_host
