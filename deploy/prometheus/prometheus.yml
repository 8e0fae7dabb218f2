global:
  scrape_interval: 2s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: fedtide-server
    static_configs:
      - targets:
          - server:9600

  - job_name: fedtide-devices
    static_configs:
      - targets:
          # devices.py: targets
          - device-1:9600
          - device-2:9600
          - device-3:9600
          - device-4:9600
          - device-5:9600
          # devices.py: end
