# A server, devices that come and go, Prometheus and Grafana: docker compose up
# The blocks between "devices.py" marks are written by that script: python devices.py 8
name: fedtide

x-experiment: &experiment ${EXPERIMENT:-experiment.toml}
x-experiment-folder: &experiment-folder ${EXPERIMENT_DIR:-./experiment}:/experiment:ro
x-packages: &packages packages:/packages:ro

x-fedtide: &fedtide
  build: {context: .., dockerfile: deploy/Dockerfile}
  working_dir: /experiment
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-check: &check {interval: 15s, timeout: 10s, retries: 4, start_period: 2m}

# Each device has its site's folder in a volume at /site, so that a new container keeps its privacy accounts,
# its personal layers and its record.
x-device: &device
  <<: *fedtide
  # A device exits with 0 when the run is over, and then stays down.
  restart: on-failure:5
  shm_size: 1gb  # A DataLoader's workers pass their batches through it.
  depends_on:
    server: {condition: service_healthy}
  healthcheck:
    <<: *check
    test: [CMD, python, -Pm, fedtide.cli.health, client, "127.0.0.1:9600"]

x-all-certificates: &all-certificates
  - *experiment-folder
  - authority:/certs/authority
  - server-certs:/certs/server
  # devices.py: mounts
  - device-1-certs:/certs/clients/process-1
  - device-2-certs:/certs/clients/process-2
  - device-3-certs:/certs/clients/process-3
  - device-4-certs:/certs/clients/process-4
  - device-5-certs:/certs/clients/process-5
  # devices.py: end

services:
  # Docker makes new volumes for root. This hands them to the image's user, who runs everything else.
  permissions:
    <<: *fedtide
    user: root
    cap_add: [CHOWN]
    network_mode: none
    entrypoint: [sh, -c, "chown fedtide: /certs/authority /certs/server /certs/clients/*"]
    volumes: *all-certificates

  # The only Fedtide process that sees the authority's key.
  certs:
    <<: *fedtide
    network_mode: none
    depends_on:
      permissions: {condition: service_completed_successfully}
    command:
      - certs
      - init
      - *experiment
      - --dir=/certs
      - --host=server,${SERVER_HOST:-localhost}
      - --keep
      # devices.py: count
      - --processes=5
      # devices.py: end
    volumes: *all-certificates

  # Installs the requirements.txt of the experiment's folder, if it has one.
  requirements:
    <<: *fedtide
    entrypoint: [sh, /opt/fedtide/requirements.sh]
    volumes: [*experiment-folder, "packages:/packages"]

  server:
    <<: *fedtide
    restart: on-failure:5
    stop_grace_period: 1m
    depends_on:
      certs: {condition: service_completed_successfully}
      requirements: {condition: service_completed_successfully}
    command:
      - server
      - *experiment
      - --set=server.round_seconds=${ROUND_SECONDS:-0.5}
      - --listen=0.0.0.0:7600
      - --certs=/certs
      - --out=/results/${RUN:-run}
      - --resume-or-start
      - --metrics=0.0.0.0:9600
      # After the last round it keeps the final metrics up, and sends late devices home. It exits only when
      # it is stopped, so the status 3 of an incomplete run causes no restart.
      - --linger=inf
    ports: ["${SERVER_BIND:-127.0.0.1}:${SERVER_PORT:-7600}:7600"]
    volumes: [*experiment-folder, *packages, "server-certs:/certs:ro", "results:/results"]
    healthcheck:
      <<: *check
      test: [CMD, python, -Pm, fedtide.cli.health, server, "127.0.0.1:7600", /certs]

  # devices.py: services
  device-1:
    <<: *device
    command: [client, *experiment, --online=0-6/30, "--server=server:7600", --certs=/certs,
              --site=/site, "--metrics=0.0.0.0:9600", --give-up-after=300]
    volumes: [*experiment-folder, *packages, "device-1-certs:/certs:ro", "device-1-site:/site"]
  device-2:
    <<: *device
    command: [client, *experiment, --online=6-12/30, "--server=server:7600", --certs=/certs,
              --site=/site, "--metrics=0.0.0.0:9600", --give-up-after=300]
    volumes: [*experiment-folder, *packages, "device-2-certs:/certs:ro", "device-2-site:/site"]
  device-3:
    <<: *device
    command: [client, *experiment, --online=12-18/30, "--server=server:7600", --certs=/certs,
              --site=/site, "--metrics=0.0.0.0:9600", --give-up-after=300]
    volumes: [*experiment-folder, *packages, "device-3-certs:/certs:ro", "device-3-site:/site"]
  device-4:
    <<: *device
    command: [client, *experiment, --online=18-24/30, "--server=server:7600", --certs=/certs,
              --site=/site, "--metrics=0.0.0.0:9600", --give-up-after=300]
    volumes: [*experiment-folder, *packages, "device-4-certs:/certs:ro", "device-4-site:/site"]
  device-5:
    <<: *device
    command: [client, *experiment, --online=24-30/30, "--server=server:7600", --certs=/certs,
              --site=/site, "--metrics=0.0.0.0:9600", --give-up-after=300]
    volumes: [*experiment-folder, *packages, "device-5-certs:/certs:ro", "device-5-site:/site"]
  # devices.py: end

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  results:
  packages:
  prometheus:
  authority:
  server-certs:
  # devices.py: volumes
  device-1-certs:
  device-1-site:
  device-2-certs:
  device-2-site:
  device-3-certs:
  device-3-site:
  device-4-certs:
  device-4-site:
  device-5-certs:
  device-5-site:
  # devices.py: end
