# promtool test rules alerts.test.yml
# Each test has one run that must raise the alert, and others that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a server that dies is reported, and one that ends after its run is not
    interval: 1m
    input_series:
      - {series: 'up{job="fedtide-server", instance="died"}', values: 1x3 0x20}
      - {series: 'fedtide_finished{job="fedtide-server", instance="died"}', values: 0x3 stale}
      - {series: 'up{job="fedtide-server", instance="done"}', values: 1x3 0x20}
      - {series: 'fedtide_finished{job="fedtide-server", instance="done"}', values: 0x2 1 stale}
    alert_rule_test:
      - {alertname: FedtideServerDown, eval_time: 5m}
      - alertname: FedtideServerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: fedtide-server, instance: died}
            exp_annotations:
              summary: The server is not answering, and had not finished. Its log ends with the cause.

  - name: a stall is reported, also before the first round, but not a slow or a finished run
    interval: 1m
    input_series:
      - {series: 'fedtide_last_progress_timestamp_seconds{instance="stuck"}', values: 0x10}
      - {series: 'fedtide_round_duration_seconds_sum{instance="stuck"}', values: 0x10}
      - {series: 'fedtide_round_duration_seconds_count{instance="stuck"}', values: 0x10}
      - {series: 'fedtide_last_progress_timestamp_seconds{instance="busy"}', values: 0+60x10}
      - {series: 'fedtide_last_progress_timestamp_seconds{instance="slow"}', values: 0x10}
      - {series: 'fedtide_round_duration_seconds_sum{instance="slow"}', values: 9000x10}
      - {series: 'fedtide_round_duration_seconds_count{instance="slow"}', values: 10x10}
      - {series: 'fedtide_last_progress_timestamp_seconds{instance="done"}', values: 0x10}
      - {series: 'fedtide_finished{instance="done"}', values: 1x10}
    alert_rule_test:
      - {alertname: FedtideStalled, eval_time: 4m}
      - alertname: FedtideStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: stuck}
            exp_annotations:
              summary: No round has ended for five minutes. The server's log says whom it waits for.

  - name: a pause is no stall, and the time to the next round counts from its end
    interval: 1m
    input_series:
      - {series: 'fedtide_last_progress_timestamp_seconds{instance="paused"}', values: 0x40}
      - {series: 'fedtide_paused{instance="paused"}', values: 0 1x19 0x20}
      - {series: 'fedtide_clients{instance="paused"}', values: 20x40}
      - {series: 'fedtide_clients_starved{instance="paused"}', values: 4x40}
    alert_rule_test:
      - {alertname: FedtideStalled, eval_time: 19m}
      - {alertname: FedtideRosterStarved, eval_time: 19m}
      - {alertname: FedtideStalled, eval_time: 24m}
      - alertname: FedtideStalled
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical, instance: paused}
            exp_annotations:
              summary: No round has ended for five minutes. The server's log says whom it waits for.

  - name: a growing or NaN loss is reported, but not a falling one or the last model's swings
    interval: 1m
    input_series:
      - {series: 'fedtide_loss{model="averaged", instance="growing"}', values: 2 1 1+1x8}
      - {series: 'fedtide_loss{model="averaged", instance="nan"}', values: 2 1 NaN NaN NaN NaN NaN NaN NaN}
      - {series: 'fedtide_loss{model="averaged", instance="falling"}', values: 2-0.3x10}
      - {series: 'fedtide_loss{model="last", instance="falling"}', values: 1 5x9}
      - {series: 'fedtide_loss{model="averaged", instance="done"}', values: 1 5x9}
      - {series: 'fedtide_finished{instance="done"}', values: 1x10}
      - {series: 'fedtide_start_timestamp_seconds{instance="growing"}', values: 7x10}
      - {series: 'fedtide_start_timestamp_seconds{instance="nan"}', values: 7x10}
      - {series: 'fedtide_start_timestamp_seconds{instance="falling"}', values: 7x10}
      - {series: 'fedtide_start_timestamp_seconds{instance="done"}', values: 7x10}
    alert_rule_test:
      - {alertname: FedtideDiverging, eval_time: 3m}
      - alertname: FedtideDiverging
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, model: averaged, instance: growing}
            exp_annotations: &diverging
              summary: The loss is NaN or twice its best of the hour. Lower local.lr or the amplification.
          - exp_labels: {severity: critical, model: averaged, instance: nan}
            exp_annotations: *diverging

  - name: a new run is compared with itself alone
    interval: 1m
    input_series:
      - {series: 'fedtide_loss{model="averaged", instance="again"}', values: 0.1x5 stale 2.3-0.1x8 9x5}
      - {series: 'fedtide_start_timestamp_seconds{instance="again"}', values: 7x5 stale 400x15}
    alert_rule_test:
      - {alertname: FedtideDiverging, eval_time: 10m}
      - {alertname: FedtideDiverging, eval_time: 15m}
      - alertname: FedtideDiverging
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: critical, model: averaged, instance: again}
            exp_annotations: *diverging

  - name: a fleet that is half down is reported, but not one on shifts, a short outage or a finished run
    interval: 1m
    input_series:
      - {series: 'fedtide_clients{instance="half"}', values: 20x10}
      - {series: 'fedtide_clients_connected{instance="half"}', values: 10x10}
      - {series: 'fedtide_clients_idle{instance="half"}', values: 0x10}
      - {series: 'fedtide_clients{instance="shifts"}', values: 20x10}
      - {series: 'fedtide_clients_connected{instance="shifts"}', values: 4x10}
      - {series: 'fedtide_clients_idle{instance="shifts"}', values: 16x10}
      - {series: 'fedtide_clients{instance="brief"}', values: 20x10}
      - {series: 'fedtide_clients_connected{instance="brief"}', values: 20x3 0x3 20x3}
      - {series: 'fedtide_clients_idle{instance="brief"}', values: 0x10}
      - {series: 'fedtide_clients{instance="done"}', values: 20x10}
      - {series: 'fedtide_clients_connected{instance="done"}', values: 0x10}
      - {series: 'fedtide_clients_idle{instance="done"}', values: 0x10}
      - {series: 'fedtide_finished{instance="done"}', values: 1x10}
    alert_rule_test:
      - alertname: FedtideFleetDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: half}
            exp_annotations: {summary: 50% of the roster is down. fedtide status says who.}

  - name: a client that stays set aside is named, and then the incomplete run
    interval: 1m
    input_series:
      - {series: 'fedtide_set_aside{instance="run", client="oslo"}', values: 1x10}
      - {series: 'fedtide_set_aside{instance="run", client="lyon"}', values: _ _ _ 1 stale}
      - {series: 'fedtide_finished{instance="run"}', values: 0x5 1x4}
      - {series: 'fedtide_incomplete{instance="run"}', values: 0x5 1x4}
    alert_rule_test:
      - alertname: FedtideClientSetAside
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: run, client: oslo}
            exp_annotations: {summary: Client oslo is set aside. The server's log says why.}
      - {alertname: FedtideIncomplete, eval_time: 5m}
      - {alertname: FedtideClientSetAside, eval_time: 7m}
      - alertname: FedtideIncomplete
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: run}
            exp_annotations: {summary: The run has ended with clients left out. run.json names them.}

  - name: a starved fifth of the roster is reported, but not one client in twenty
    interval: 1m
    input_series:
      - {series: 'fedtide_clients{instance="fifth"}', values: 20x10}
      - {series: 'fedtide_clients_starved{instance="fifth"}', values: 4x10}
      - {series: 'fedtide_clients{instance="one"}', values: 20x10}
      - {series: 'fedtide_clients_starved{instance="one"}', values: 1x10}
    alert_rule_test:
      - {alertname: FedtideRosterStarved, eval_time: 4m}
      - alertname: FedtideRosterStarved
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: fifth}
            exp_annotations: {summary: 20% of the roster has not been counted for ten windows.}

  - name: rejected updates are reported, but not clients who merely leave
    interval: 1m
    input_series:
      - {series: 'fedtide_clients_asked_total{instance="bad"}', values: 0+100x20}
      - {series: 'fedtide_clients_missed_total{instance="bad", reason="non-finite"}', values: 0+8x20}
      - {series: 'fedtide_clients_missed_total{instance="bad", reason="error"}', values: 0+7x20}
      - {series: 'fedtide_clients_asked_total{instance="good"}', values: 0+100x20}
      - {series: 'fedtide_clients_missed_total{instance="good", reason="disconnected"}', values: 0+50x20}
      - {series: 'fedtide_clients_missed_total{instance="good", reason="error"}', values: 0+1x20}
    alert_rule_test:
      - alertname: FedtideManyRejections
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 15% of updates are rejected. rounds.jsonl says whose, and why.
