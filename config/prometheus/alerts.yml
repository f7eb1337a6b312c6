# Example alerts on Penstock's /metrics.
groups:
  - name: penstock
    rules:
      - alert: PenstockRefusesMuch
        expr: >
          sum by (rule) (rate(penstock_decisions_total{outcome="refused"}[5m]))
          / sum by (rule) (rate(penstock_decisions_total[5m])) > 0.25
        for: 15m
        annotations:
          summary: Rule {{ $labels.rule }} refuses over a quarter of its requests. See `penstock status`.
      - alert: PenstockAppFails
        expr: >
          sum by (route) (rate(penstock_responses_total{class="5xx"}[5m]))
          / sum by (route) (rate(penstock_responses_total[5m])) > 0.05
        for: 5m
        annotations:
          summary: Over 5% of the answers on route {{ $labels.route }} are 5xx.
      - alert: PenstockOverloaded
        expr: penstock_overloaded == 1
        for: 5m
        annotations:
          summary: Route {{ $labels.route }} gets more than its app can do. `penstock status` says what takes its time.
      - alert: PenstockStoreDown
        expr: penstock_store_up == 0
        for: 1m
        annotations:
          summary: Redis or one of its shards is not in use or refuses commands, or the state file cannot be saved.
      - alert: PenstockStoreErrors
        expr: increase(penstock_store_errors_total[15m]) > 0
        annotations:
          summary: Commands to Redis or saves have failed. The log has the cause, unless it was a lone timeout.
      - alert: PenstockEvictsKeys
        expr: increase(penstock_evictions_total[15m]) > 0
        annotations:
          summary: Rule {{ $labels.rule }} has reached max_keys, and is forgetting keys early.
      - alert: PenstockReloadRejected
        expr: penstock_last_reload_successful == 0
        for: 5m
        annotations:
          summary: The file has a mistake. The old rules stay, and a restart would fail.
      - alert: PenstockNearConnectionLimit
        expr: penstock_connections / penstock_max_connections > 0.8
        for: 10m
        annotations:
          summary: Over 80% of the connections are in use.
      - alert: PenstockShortOfRoom
        expr: >
          increase(penstock_connections_evicted_total{state="active"}[15m]) > 0
          or increase(penstock_turned_away_total[15m]) > 0
        annotations:
          summary: Requests were cut off or turned away for want of memory, descriptors or connections.
      - alert: PenstockDropsLogLines
        expr: increase(penstock_log_lines_dropped_total[15m]) > 0
        annotations:
          summary: The log's reader or disk is not keeping up.
