# Messages like message.json, as nodes. otel2pv and Spanloom run this same program.
.request as $request
| .calls[]
| {
    treeId: $request,
    nodeId: .id,
    parentId: .caller,
    childIds: .callees,
    nodeType: .what,
    timestamp: (.ended | fromdate),
    appJSON: {
      jobId: $request,
      jobName: .what,
      eventId: .id,
      eventType: .what,
      timestamp: .ended,
      applicationName: .app
    }
  }
