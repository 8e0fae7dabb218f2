"""What observes the rounds: the ledger's records, the recorder and Prometheus."""
