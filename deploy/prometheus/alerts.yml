groups:
  - name: fedtide
    rules:
      - record: instance:fedtide_seconds_without_progress
        # The end of a pause counts as progress.
        expr: |
          time() - (
            max_over_time(timestamp(fedtide_paused == 1)[6h:1m]) > fedtide_last_progress_timestamp_seconds
            or fedtide_last_progress_timestamp_seconds
          )

      - record: start:fedtide_loss
        # A series for each start of the server, so that a run is never compared with the one before it.
        # The averaged model, because the last one swings with every change of shift.
        expr: |
          fedtide_loss{model="averaged"} * ignoring (model, start) group_left (start)
            count_values without () ("start", fedtide_start_timestamp_seconds)

      - alert: FedtideServerDown
        expr: up{job="fedtide-server"} == 0 unless last_over_time(fedtide_finished[7d]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server is not answering, and had not finished. Its log ends with the cause.

      - alert: FedtideStalled
        # The second condition spares runs whose rounds are always slow.
        expr: |
          instance:fedtide_seconds_without_progress > 300
          unless instance:fedtide_seconds_without_progress
            < 5 * fedtide_round_duration_seconds_sum / fedtide_round_duration_seconds_count
          unless fedtide_finished == 1
          unless fedtide_paused == 1
        labels: {severity: critical}
        annotations:
          summary: No round has ended for five minutes. The server's log says whom it waits for.

      - alert: FedtideDiverging
        expr: |
          max without (start) (
            start:fedtide_loss - min_over_time(start:fedtide_loss[1h]) > abs(min_over_time(start:fedtide_loss[1h]))
            or start:fedtide_loss != start:fedtide_loss
          )
          unless ignoring (model) fedtide_finished == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The loss is NaN or twice its best of the hour. Lower local.lr or the amplification.

      - alert: FedtideFleetDown
        # A client that is idle outside its online hours is not down.
        expr: |
          1 - (fedtide_clients_connected + fedtide_clients_idle) / fedtide_clients > 0.3
          unless fedtide_finished == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the roster is down. fedtide status says who."

      - alert: FedtideClientSetAside
        expr: fedtide_set_aside == 1 unless ignoring (client) fedtide_finished == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Client {{ $labels.client }} is set aside. The server's log says why.

      - alert: FedtideIncomplete
        expr: fedtide_incomplete == 1
        labels: {severity: warning}
        annotations:
          summary: The run has ended with clients left out. run.json names them.

      - alert: FedtideRosterStarved
        expr: |
          fedtide_clients_starved / fedtide_clients > 0.1 unless fedtide_finished == 1 unless fedtide_paused == 1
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
