groups:
  - name: fedtide
    rules:
      - alert: FedtideServerDown
        expr: up{job="fedtide-server"} == 0 unless last_over_time(fedtide_finished[7d]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server is not answering, and had not finished. Its log ends with the cause.

      - alert: FedtideStalled
        # The second condition spares runs whose rounds are always slow.
        expr: |
          time() - fedtide_last_progress_timestamp_seconds > 300
          unless time() - fedtide_last_progress_timestamp_seconds
            < 5 * fedtide_round_duration_seconds_sum / fedtide_round_duration_seconds_count
          unless fedtide_finished == 1
        labels: {severity: critical}
        annotations:
          summary: No round has ended for five minutes. The server's log says whom it waits for.

      - alert: FedtideDiverging
        # The averaged model, because the last one swings with every change of shift.
        expr: |
          (
            fedtide_loss{model="averaged"} - min_over_time(fedtide_loss{model="averaged"}[1h])
              > abs(min_over_time(fedtide_loss{model="averaged"}[1h]))
            or fedtide_loss{model="averaged"} != fedtide_loss{model="averaged"}
          )
          unless ignoring (model) fedtide_finished == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The loss is NaN or twice its best of the hour. Lower local.lr or the amplification.

      - alert: FedtideRosterStarved
        expr: fedtide_clients_starved / fedtide_clients > 0.1 unless fedtide_finished == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the roster has not been counted for ten windows."

      - alert: FedtideManyRejections
        expr: |
          sum without (reason) (
            rate(fedtide_clients_missed_total{reason=~"error|malformed|non-finite|example-count|too-large|set-aside"}[10m])
          ) / rate(fedtide_clients_asked_total[10m]) > 0.1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of updates are rejected. rounds.jsonl says whose, and why."
