receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  batch: {send_batch_max_size: 8192}

exporters:
  otlp_grpc:
    endpoint: spanloom:4317
    tls: {insecure: true}

service:
  pipelines:
    traces: {receivers: [otlp], processors: [batch], exporters: [otlp_grpc]}
