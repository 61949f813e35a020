# Merge this into your alertmanager.yml.
route:
  receiver: people
  group_by: [node] # so that a sick node is one message
  routes:
    # Resurge gets every alert about a node, and its alerts.actions picks among them.
    - receiver: resurge
      matchers: ['node != ""']
      group_wait: 5s
      group_interval: 1m
      repeat_interval: 15m # a node forgets an alert that is not repeated for an hour
      continue: true
    - receiver: people
      matchers: ['severity != "info"']
    - receiver: nobody

receivers:
  - name: resurge
    webhook_configs:
      - url: http://127.0.0.1:9482/alerts
        send_resolved: true # which lets the node return
        http_config:
          authorization:
            # A copy of Resurge's alerts.token_file that only Alertmanager's user can read
            credentials_file: /etc/prometheus/resurge-token
  # Add your own slack_configs, pagerduty_configs or the like. A dead controller cannot report itself.
  - name: people
  - name: nobody
