# Traces in memory, and the Monitor tab on Spanloom's metrics.
extensions:
  jaeger_storage:
    backends:
      traces:
        memory: {max_traces: 100000}
    metric_backends:
      metrics:
        prometheus:
          endpoint: http://prometheus:9090
          normalize_calls: true
          normalize_duration: true
  jaeger_query:
    storage: {traces: traces, metrics: metrics}
    http: {endpoint: "0.0.0.0:16686"}

receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}

exporters:
  jaeger_storage_exporter: {trace_storage: traces}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces: {receivers: [otlp], exporters: [jaeger_storage_exporter]}
