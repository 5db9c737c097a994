"""Running workers as processes on this machine."""
