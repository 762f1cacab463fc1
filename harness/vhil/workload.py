"""The public API for code that runs in a child: workloads and faults."""
