apiVersion: v2
name: spanloom
description: Verifies, repairs and sequences OpenTelemetry traces
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
keywords: [opentelemetry, tracing, jaeger]
