"""The torch back end: the rule itself, on any device, with replicas as its batch."""
