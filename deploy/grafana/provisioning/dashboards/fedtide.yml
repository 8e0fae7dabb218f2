apiVersion: 1
providers:
  - name: Fedtide
    type: file
    options:
      path: /etc/grafana/dashboards
