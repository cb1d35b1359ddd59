# Prometheus rules for `gpuwatch export`. List this file under rule_files.
groups:
  - name: gpuwatch
    rules:
      - alert: GpuMemoryLeak
        expr: gpuwatch_findings{id="memory-growth", severity="warning"} > 0
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} gains GPU memory at every step"
          description: "gpuwatch-report --run {{ $labels.run }} names the line, and gpuwatch census the variable."

      - alert: HostMemoryLeak
        expr: gpuwatch_findings{id="host-growth", severity="warning"} > 0
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} gains memory on the host at every step"

      - alert: GpuOutOfMemory
        expr: gpuwatch_findings{id=~"out-of-memory|context-failed", severity="error"} > 0
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has failed on a GPU: {{ $labels.id }} {{ $labels.cause }}"
          description: "gpuwatch-report --run {{ $labels.run }} has the cause and the remedies."

      - alert: GpuMemoryWasted
        expr: gpuwatch_findings{id=~"stray-context|shared-gpu|orphan-process", severity="warning"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} wastes GPU memory: {{ $labels.id }} {{ $labels.cause }}"

      - alert: GpuNearlyFull
        expr: >
          sum by (instance, run, uuid) (gpuwatch_memory_bytes{kind!="cache"})
          / on (instance, run, uuid) gpuwatch_capacity_bytes > 0.95
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Run {{ $labels.run }} uses {{ $value | humanizePercentage }} of {{ $labels.uuid }}, without its cache"

      - alert: GpuRankSilent
        expr: time() - gpuwatch_last_heartbeat_timestamp_seconds > 180
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} is alive, but has stopped writing its trace"
