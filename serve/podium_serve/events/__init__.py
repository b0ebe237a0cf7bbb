"""Live events: a durable log beside each bundle, which every worker replays and a subprocess compacts."""
