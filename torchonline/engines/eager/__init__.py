"""The torch back end. It calls the rule itself, on any device, with the replicas as its batch."""
