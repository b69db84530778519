"""The entry points: the host's checks around one compiled program each."""
